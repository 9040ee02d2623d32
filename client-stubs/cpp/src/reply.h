#pragma once

#include "request_builder.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

// Turns a response into tensors, and notes the room that they wanted.
Result ReadResult(const RequestBuilder& request, v1::InferResponse response);

}  // namespace tensorlease::internal
