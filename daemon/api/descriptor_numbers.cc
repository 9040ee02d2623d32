#include "api/descriptor_numbers.h"

#include <fcntl.h>

#include "base/descriptor_reserve.h"

namespace tensorlease::daemon {
namespace {

bool HasSameRights(const Caller& one, const Caller& other) {
  return one.uid == other.uid && one.administrator == other.administrator;
}

}  // namespace

Fd DescriptorNumbers::Assign(const Fd& socket, Peer peer, TimePoint now) {
  if (now >= next_restart_) {
    next_ = 0;
    next_restart_ = now + kRest;
  }
  Fd copy = Search(socket, peer.caller, now);
  if (!copy) {
    next_ = 0;
    copy = Search(socket, peer.caller, now);
  }
  if (copy) {
    peer.socket = copy.Get();
    uses_.insert_or_assign(copy.Get(), Use{.peer = peer});
  }
  return copy;
}

Fd DescriptorNumbers::Search(const Fd& socket, const Caller& caller, TimePoint now) {
  while (Fd copy = UnlessInReserve(Fd(fcntl(socket.Get(), F_DUPFD_CLOEXEC, next_)))) {
    next_ = copy.Get() + 1;
    const auto earlier = uses_.find(copy.Get());
    if (earlier == uses_.end() || HasSameRights(earlier->second.peer.caller, caller)) {
      return copy;
    }
    // The kernel gave us this number, so gRPC has closed it.
    std::optional<TimePoint>& found_closed = earlier->second.found_closed;
    found_closed = found_closed.value_or(now);
    if (now - *found_closed >= kRest) {
      return copy;
    }
  }
  return {};
}

const Peer* DescriptorNumbers::Find(int number) const {
  const auto use = uses_.find(number);
  return use == uses_.end() || use->second.found_closed ? nullptr : &use->second.peer;
}

}  // namespace tensorlease::daemon
