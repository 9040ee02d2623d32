// Staging memory is a region of a session that its client never sees. The daemon passes the
// client's large inline tensors to the upstream through it.
//
// It is only an optimisation, so no request waits for it or fails without it. A request that finds
// none goes inline, and triggers an allocation for the next. It counts against the session's
// quotas, but uses only their spare room, and is released as soon as a lease needs that room.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "broker/lease/regions.h"

namespace tensorlease::daemon {

// After an allocation has failed, or the room was needed, none is tried for this long.
inline constexpr Duration kStagingPause = std::chrono::seconds(2);

// Returns a region that is large enough, registered, intact and not in use. If there is none, it
// returns null, and tries to allocate one for the next request.
Region* StagingMemoryFor(Regions& regions, const std::shared_ptr<Session>& owner,
                         uint64_t byte_size);

// A region that a request is using is freed once that request has settled.
void ReleaseStagingMemory(Session& session, TimePoint allocate_again);

}  // namespace tensorlease::daemon
