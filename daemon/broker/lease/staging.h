// Staging memory is a session's region that its client never sees. Large tensors that the client
// sent inline go to the upstream through it.
//
// It only makes requests faster, so no request waits for it or fails for want of it. A request that
// finds none goes inline, and has some allocated for the next. It counts against the session's
// quotas, but takes only what they can spare, and is given back as soon as a lease needs the room.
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

// What a request is using goes once that request has settled.
void ReleaseStagingMemory(Session& session, TimePoint allocate_again);

}  // namespace tensorlease::daemon
