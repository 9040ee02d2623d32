#pragma once

#include <cstdint>
#include <memory>

#include "base/result.h"
#include "broker/lease/lease_allocator.h"

namespace tensorlease::daemon {

// Moves the inline outputs that exceed the limit to a new lease. If no lease is available they stay
// inline, since the model must not run twice. Calls `done` at once if there is nothing to move.
void SpillOutputs(LeaseAllocator& allocator, const std::shared_ptr<Session>& owner,
                  uint64_t inline_limit, v1::InferResponse& response, Task done);

}  // namespace tensorlease::daemon
