// Ends a session when its process exits or its stream closes. Watching the stream is not enough,
// because a forked child keeps the connection open.
#pragma once

#include "api/context.h"
#include "api/transport/call.h"

namespace tensorlease::daemon {

// Opens or resumes a session that lasts until `call` is abandoned or its process exits, and sends
// the session's events down that call.
Result<> AnchorSession(ApiContext& context, const CallPtr& call,
                       const v1::OpenSessionRequest& request);

// Returns the session for the peer's calls in Triton's API, and opens or resumes it if needed. All
// connections of a process share one. If the kernel cannot identify the process, each has its own.
Result<const Session*> SessionOfProcess(ApiContext& context, PeerConnection& peer);

// Keeps a session of the last daemon until it is resumed: for as long as its process lives, or for
// `resume_grace` if that cannot be seen.
void AnchorAdoptedSession(ApiContext& context, const saved::Session& session);

}  // namespace tensorlease::daemon
