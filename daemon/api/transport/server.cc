#include "api/transport/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>

#include "api/context.h"
#include "api/transport/grpc/connection.h"
#include "api/transport/lane.h"
#include "base/log.h"

namespace tensorlease::daemon {
namespace {

bool IsInGroup(const Fd& socket, const ucred& peer, gid_t group) {
  // The first call fails, and says how much room is needed.
  socklen_t size = 0;
  getsockopt(socket.Get(), SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket.Get(), SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) {
    groups.clear();
  }
  return peer.gid == group || std::ranges::count(groups, group) > 0;
}

}  // namespace

void Server::Listen(ListeningSocket main, ListeningSocket lane) {
  Loop& loop = router_.Context().loop;
  listeners_.emplace_back(loop, std::move(lane), std::bind_front(&Server::Accept, this, ServeLane));
  listeners_.emplace_back(loop, std::move(main), std::bind_front(&Server::Accept, this, ServeGrpc));
}

void Server::Accept(Framing* framing, Fd socket) {
  const std::optional<ucred> peer = PeerOf(socket);
  if (!peer) {
    Log(Severity::kWarning, "dropping a connection: cannot tell who connected: {}",
        ErrnoText(errno));
    return;
  }
  const std::optional<uint32_t>& admin_group = router_.Context().config.admin_group;
  const Caller caller = {.pid = static_cast<uint32_t>(peer->pid),
                         .uid = peer->uid,
                         .administrator = peer->uid == 0 || peer->uid == geteuid() ||
                                          (admin_group && IsInGroup(socket, *peer, *admin_group))};
  const auto added = open_.insert(framing(router_, std::move(socket), caller)).first;
  const std::shared_ptr<PeerConnection> connection = *added;
  connection->on_closed.emplace_back([this, added] { open_.erase(added); });
  connection->Proceed();
}

bool Server::HasCalls() const {
  return std::ranges::any_of(open_, &PeerConnection::HasCalls);
}

bool Server::IsFlushed() const {
  return std::ranges::all_of(open_, [](const std::shared_ptr<PeerConnection>& connection) {
    return !connection->IsOpen() || connection->IsFlushed();
  });
}

void Server::Seal() {
  std::ranges::for_each(open_, &PeerConnection::Seal);
}

void Server::Close() {
  for (const std::shared_ptr<PeerConnection>& connection : std::set(open_)) {
    connection->SayGoodbye();
    connection->Close();
  }
}

}  // namespace tensorlease::daemon
