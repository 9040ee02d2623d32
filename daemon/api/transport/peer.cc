#include "api/transport/peer.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/descriptor_reserve.h"

namespace tensorlease::daemon {
namespace {

// SO_PEERPIDFD, which Debian 12's headers lack.
constexpr int kPeerPidfdOption = 77;

std::vector<gid_t> SupplementaryGroups(int socket) {
  // The first call fails, and says how much room is needed.
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) != 0) {
    groups.clear();
  }
  return groups;
}

bool IsAdministrator(int socket, const ucred& peer, std::optional<uint32_t> admin_group) {
  if (peer.uid == 0 || peer.uid == geteuid()) {
    return true;
  }
  return admin_group && (peer.gid == *admin_group ||
                         std::ranges::count(SupplementaryGroups(socket), *admin_group) > 0);
}

// Returns the pidfd, or -1 with errno set.
int AskKernelForPidfd(const Peer& peer) {
  int pidfd = -1;
  socklen_t size = sizeof pidfd;
  if (getsockopt(peer.socket, SOL_SOCKET, kPeerPidfdOption, &pidfd, &size) == 0) {
    return pidfd;
  }
  if (errno != ENOPROTOOPT || peer.caller.pid == 0) {
    return -1;
  }
  return static_cast<int>(syscall(SYS_pidfd_open, peer.caller.pid, 0));
}

Failure NoDescriptorForSession() {
  return Fail(v1::REASON_LIMIT_EXCEEDED,
              "cannot open a session: the daemon has no file descriptors left. Close connections "
              "or release leases, and connect anew; or raise its limit on open files");
}

}  // namespace

Result<Peer> IdentifyPeer(const Fd& socket, std::optional<uint32_t> admin_group) {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.Get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return Fail(v1::REASON_INTERNAL, "cannot tell who connected: {}", ErrnoText(errno));
  }
  return Peer{.caller = {.pid = static_cast<uint32_t>(peer.pid),
                         .uid = peer.uid,
                         .administrator = IsAdministrator(socket.Get(), peer, admin_group)},
              .socket = socket.Get()};
}

Result<Fd> OpenPidfd(const Peer& peer) {
  // The listener will soon close such a connection.
  if (IsInReserve(peer.socket, DescriptorUse::kSession)) {
    return NoDescriptorForSession();
  }
  Fd pidfd = UnlessInReserve(Fd(AskKernelForPidfd(peer)), DescriptorUse::kSession);
  const int error = errno;
  // ENOSYS and EPERM are what old kernels and container sandboxes say.
  if (pidfd || error == ENOPROTOOPT || error == ENOSYS || error == EPERM) {
    return pidfd;
  }
  if (error == ESRCH || error == EINVAL) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "the process that made this connection has exited: after a fork, connect anew");
  }
  if (error == EMFILE || error == ENFILE) {
    return NoDescriptorForSession();
  }
  return Fail(v1::REASON_INTERNAL, "cannot watch the client's process: {}", ErrnoText(error));
}

Result<HangUpWatch> WatchForHangUp(const Peer& peer) {
  HangUpWatch watch = {
      .socket =
          UnlessInReserve(Fd(fcntl(peer.socket, F_DUPFD_CLOEXEC, 0)), DescriptorUse::kSession),
      .signal = UnlessInReserve(Fd(epoll_create1(EPOLL_CLOEXEC)), DescriptorUse::kSession)};
  epoll_event hang_up = {.events = EPOLLRDHUP};
  if (epoll_ctl(watch.signal.Get(), EPOLL_CTL_ADD, watch.socket.Get(), &hang_up) != 0) {
    return NoDescriptorForSession();
  }
  return watch;
}

}  // namespace tensorlease::daemon
