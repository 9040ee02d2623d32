// Who is at the other end of a connection. It comes from the kernel, never from the client.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "api/transport/held_bytes.h"
#include "base/fd.h"
#include "base/result.h"
#include "broker/api_limits.h"
#include "broker/ids.h"
#include "broker/request/reply_pacer.h"

namespace tensorlease::daemon {

struct Peer {
  Caller caller;
  // Stays open while any of the connection's calls is open.
  int socket = -1;
  std::shared_ptr<HeldBytes> held_bytes = std::make_shared<HeldBytes>();
  std::shared_ptr<ReplyPacer> replies = std::make_shared<ReplyPacer>(kMaxReplyBytes);
  // The token of the session that this connection last used for Triton's API.
  std::shared_ptr<std::string> process_session = std::make_shared<std::string>();
};

Result<Peer> IdentifyPeer(const Fd& socket, std::optional<uint32_t> admin_group);

// A descriptor that turns readable when the peer's process exits. It is empty where the kernel
// cannot name that process: before Linux 6.5, for a peer in another PID namespace.
Result<Fd> OpenPidfd(const Peer& peer);

// Stands in for a pidfd: its descriptor turns readable when the connection closes.
struct HangUpWatch {
  Fd socket;
  Fd signal;
};
Result<HangUpWatch> WatchForHangUp(const Peer& peer);

}  // namespace tensorlease::daemon
