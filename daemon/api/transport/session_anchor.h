// What keeps a session open: its process and its stream. The process is watched as well as the
// stream because a forked child keeps the connection open.
#pragma once

#include "api/transport/call.h"
#include "base/loop.h"
#include "broker/broker.h"

namespace tensorlease::daemon {

// Opens or resumes a session that lasts until `call` is abandoned or its process exits, and sends
// the session's events down that call.
void AnchorSession(Loop& loop, Broker& broker, const CallPtr& call,
                   const v1::OpenSessionRequest& request);

// The session that stands for the peer's process in Triton's own API, over all of its connections.
// It is opened, or resumed, if need be. Where the kernel cannot name the process, it stands for the
// connection.
Result<const Session*> SessionOfProcess(Loop& loop, Broker& broker, const Peer& peer);

// Keeps a session of the last daemon until it is resumed: for as long as its process lives, or for
// `grace` if that cannot be seen.
void AnchorAdoptedSession(Loop& loop, Broker& broker, const saved::Session& session,
                          Duration grace);

}  // namespace tensorlease::daemon
