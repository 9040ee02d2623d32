#include "api/transport/server.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>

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
  listeners_.emplace_back(loop_, std::move(lane),
                          std::bind_front(&Server::Accept, this, ServeLane));
  listeners_.emplace_back(loop_, std::move(main),
                          std::bind_front(&Server::Accept, this, ServeGrpc));
}

void Server::Accept(Framing* framing, Fd socket) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.Get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    Log(Severity::kWarning, "dropping a connection: cannot tell who connected: {}",
        ErrnoText(errno));
    return;
  }
  const std::optional<uint32_t>& admin_group = router_.Context().config.admin_group;
  const Caller caller = {.pid = static_cast<uint32_t>(peer.pid),
                         .uid = peer.uid,
                         .administrator = peer.uid == 0 || peer.uid == geteuid() ||
                                          (admin_group && IsInGroup(socket, peer, *admin_group))};
  const std::shared_ptr<PeerConnection> connection = framing(router_, std::move(socket), caller);
  const auto added = open_.insert(connection).first;
  connection->on_closed.emplace_back([this, added] { open_.erase(added); });
  if (IsInReserve(connection->socket.Get(), DescriptorUse::kSession)) {
    KeepBriefly(connection);
  }
  connection->Proceed();
}

// Such a connection can ask for health or status, revoke, and learn why it gets no session. They
// are few and are closed soon, so there is always room for one more.
void Server::KeepBriefly(const std::shared_ptr<PeerConnection>& connection) {
  // This matches how long the command line waits for an answer.
  constexpr Duration kLifetime = std::chrono::seconds(10);
  if (loop_.Now() >= next_warning_) {
    next_warning_ = loop_.Now() + std::chrono::minutes(1);
    Log(Severity::kWarning,
        "the daemon has no file descriptors left: new connections get no session, and are soon "
        "closed. Raise its limit on open files");
  }
  const auto added = brief_.insert(brief_.end(), connection);
  Timer expiry = loop_.After(kLifetime, [connection] { connection->Close(); });
  connection->on_closed.emplace_back(
      [this, added, expiry = std::move(expiry)] { brief_.erase(added); });

  // They take at most half of the descriptors kept from all other uses.
  if (std::ssize(brief_) > std::max(4, ReservedDescriptors() / 8)) {
    // Close the oldest connection of the user and process with the most, so a flood hurts only
    // itself.
    const auto share = [this](const auto& one) {
      const auto same_user = [&](const auto& other) {
        return other->caller.uid == one->caller.uid;
      };
      const auto same_process = [&](const auto& other) {
        return same_user(other) && other->caller.pid == one->caller.pid;
      };
      return std::pair(std::ranges::count_if(brief_, same_user),
                       std::ranges::count_if(brief_, same_process));
    };
    const std::shared_ptr<PeerConnection> evicted = *std::ranges::max_element(brief_, {}, share);
    evicted->Close();
  }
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
