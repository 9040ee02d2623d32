#pragma once

#include "draft.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

// Turns a response into tensors, which take over any leases that came with it.
Result ReadResult(const Draft& draft, v1::InferResponse response);

}  // namespace tensorlease::internal
