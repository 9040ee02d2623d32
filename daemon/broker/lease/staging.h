// Staging memory is a region of a session that its client never sees. The daemon passes the
// client's large inline tensors to the upstream through it.
//
// It is only an optimisation, so no request waits for it or fails without it. A request that finds
// none goes inline, and triggers an allocation for the next. It counts against the session's
// quotas, but uses only their spare room, and is released as soon as a lease needs that room.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

// Staging memory that has not been used for this long is released.
inline constexpr Duration kStagingIdleLimit = std::chrono::seconds(5);
// After an allocation has failed, or the room was needed, none is tried for this long.
inline constexpr Duration kStagingPause = std::chrono::seconds(2);

// A region that is large enough, registered, intact and not in use. Null if there is none.
Region* FindStagingMemory(const Session& session, uint64_t byte_size);

// The size to allocate for a request that found none. Nothing if the session should get no more.
std::optional<uint64_t> SizeOfNextStagingMemory(const Session& session, uint64_t byte_size,
                                                TimePoint now);

// A region that a request is using is freed once that request has settled.
void ReleaseStagingMemory(Session& session, TimePoint allocate_again);

}  // namespace tensorlease::daemon
