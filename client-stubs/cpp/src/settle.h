#pragma once

#include <cstdint>

#include "request_builder.h"

namespace tensorlease::internal {

class Session;

// Takes over the leases and pins of a request that was abandoned, until the daemon says that it has
// settled. `ticket` names its pins, and `number` is the one that it was sent with.
void UnpinOnceSettled(Session& session, std::uint64_t ticket, std::uint64_t number,
                      RequestMemory memory);

}  // namespace tensorlease::internal
