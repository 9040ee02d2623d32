#include "api/transport/brief_connections.h"

#include <sys/socket.h>

#include <algorithm>

#include "base/descriptor_reserve.h"
#include "base/log.h"

namespace tensorlease::daemon {

void BriefConnections::Connection::HangUp() const {
  if (IsOpen()) {
    shutdown(descriptor, SHUT_RDWR);
  }
}

void BriefConnections::Add(const Fd& socket) {
  // This matches how long the command line waits for an answer.
  constexpr Duration kLifetime = std::chrono::seconds(10);
  if (scheduler_.Now() >= next_warning_) {
    next_warning_ = scheduler_.Now() + std::chrono::minutes(1);
    Log(Severity::kWarning,
        "the daemon has no file descriptors left: new connections get no session, and are soon "
        "closed. Raise its limit on open files");
  }
  connections_.remove_if([](const Connection& connection) { return !connection.IsOpen(); });

  ucred peer = {};
  socklen_t size = sizeof peer;
  getsockopt(socket.Get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  Connection& added = connections_.emplace_back(Connection{
      .descriptor = socket.Get(), .inode = InodeOf(socket.Get()), .peer = {peer.uid, peer.pid}});
  added.expiry = scheduler_.After(kLifetime, [&added] { added.HangUp(); });
  // Across both sockets, this uses at most half of the descriptors kept from all other uses.
  if (std::ssize(connections_) > std::max(2, ReservedDescriptors() / 16)) {
    EvictOne();
  }
}

// Closes the oldest connection of the user and process with the most, so a flood hurts only itself.
void BriefConnections::EvictOne() {
  const auto share = [this](const Connection& connection) {
    const auto same_user = [&](const Connection& other) {
      return other.peer.first == connection.peer.first;
    };
    return std::pair(std::ranges::count_if(connections_, same_user),
                     std::ranges::count(connections_, connection.peer, &Connection::peer));
  };
  const auto evicted = std::ranges::max_element(connections_, {}, share);
  evicted->HangUp();
  connections_.erase(evicted);
}

}  // namespace tensorlease::daemon
