#include "call_sockets.h"

#include <poll.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// Each socket uses descriptors in the daemon, and with more callers a wake-up no longer matters.
constexpr std::size_t kMostCallSockets = 16;

// One call on one socket. It blocks until the grace period after its deadline or cancellation.
class Exchange {
 public:
  Exchange(Socket* socket, Deadline deadline, const std::stop_token* cancel)
      : socket_(socket), until_(deadline.WithGrace()), cancel_(cancel) {}

  bool gave_up() const { return gave_up_; }

  // Both fail if the daemon is gone, or on giving up.
  bool Send(std::string_view bytes) {
    while (const std::optional<std::size_t> sent = socket_->Send(bytes)) {
      bytes.remove_prefix(*sent);
      if (bytes.empty() || !Await(POLLOUT)) {
        break;
      }
    }
    return bytes.empty();
  }

  std::optional<v1::Frame> AwaitReply(std::uint64_t call) {
    const std::stop_callback on_cancel(*cancel_, [socket = socket_, call, origin = Origin()] {
      if (!origin.inherited()) {
        socket->Send(CancelFrame(call));
      }
    });
    std::optional<v1::Frame> frame;
    while (!frame && Await(POLLIN) && socket_->Receive()) {
      frame = socket_->TakeFrame();
    }
    return frame;
  }

 private:
  // Only the daemon's answer to a cancel wakes this thread, so it looks at the token now and then.
  bool Await(short events) {
    if (until_.passed()) {
      gave_up_ = true;
      return false;
    }
    const Deadline next = cancel_->stop_possible() ? Earlier(until_, Deadline(kGrace)) : until_;
    if (cancel_->stop_requested()) {
      until_ = next;
    }
    socket_->Await(events, next);
    return true;
  }

  Socket* socket_;
  Deadline until_;
  const std::stop_token* cancel_;
  bool gave_up_ = false;
};

}  // namespace

bool CallSockets::Call(Request request, const std::stop_token& cancel, const Handler& handler) {
  const std::uint64_t call = next_call_++;
  const std::string bytes = request.Encode(call);
  Socket* socket = Borrow();
  if (socket == nullptr) {
    return false;
  }
  Exchange exchange(socket, request.deadline(), &cancel);
  if (!exchange.Send(bytes)) {
    // The daemon drops a frame that it has only in part.
    Discard(socket, DaemonGone());
    if (exchange.gave_up()) {
      throw Unanswered(cancel.stop_requested(), request.deadline());
    }
    return false;
  }
  std::optional<v1::Frame> frame = exchange.AwaitReply(call);
  if (exchange.gave_up()) {
    v1::Frame last = Discard(socket, Unanswered(cancel.stop_requested(), request.deadline()));
    handler(last);
    return true;
  }
  if (!frame || frame->call() != call) {
    // After a cancel, that may be all that was left unread.
    const bool arrived = !socket->left_unread() || cancel.stop_requested();
    v1::Frame last = Discard(socket, frame ? DaemonGone(frame->error().message()) : DaemonGone());
    if (arrived) {
      handler(last);
    }
    return arrived;
  }
  // The Connection knows, or is about to, what has become of the daemon and of the session.
  const bool taken = !WasTurnedAway(*frame, v1::REASON_SHUTTING_DOWN) &&
                     !WasTurnedAway(*frame, v1::REASON_SESSION_UNKNOWN);
  const auto give_back = [this](Socket* borrowed) { GiveBack(borrowed); };
  const std::unique_ptr<Socket, decltype(give_back)> loan(socket, give_back);
  if (taken) {
    request.QuoteTimeout(*frame);
    handler(*frame);
  }
  return taken;
}

Socket* CallSockets::Borrow() {
  const std::scoped_lock lock(mutex_);
  if (!idle_.empty()) {
    Socket* socket = idle_.back();
    idle_.pop_back();
    return socket;
  }
  if (suspended_ || !can_dial_ || sockets_.size() >= kMostCallSockets) {
    return nullptr;
  }
  try {
    return &sockets_.emplace_back(path_);
  } catch (const Error&) {
    // The socket may be out of reach by now, as after chroot, while the session is in good health.
    can_dial_ = false;
    return nullptr;
  }
}

void CallSockets::GiveBack(Socket* socket) {
  const std::scoped_lock lock(mutex_);
  if (suspended_) {
    sockets_.remove_if([socket](const Socket& other) { return &other == socket; });
  } else {
    idle_.push_back(socket);
  }
}

// Makes an error frame in place of the response that never came.
v1::Frame CallSockets::Discard(Socket* socket, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  sockets_.remove_if([socket](const Socket& other) { return &other == socket; });
  return BrokenFrame(closed_ ? ClosedMidCall() : cause);
}

void CallSockets::Suspend() {
  const std::scoped_lock lock(mutex_);
  suspended_ = true;
  sockets_.remove_if(
      [this](const Socket& socket) { return std::ranges::find(idle_, &socket) != idle_.end(); });
  idle_.clear();
}

void CallSockets::Resume() {
  const std::scoped_lock lock(mutex_);
  suspended_ = closed_;
  can_dial_ = true;
}

void CallSockets::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  Suspend();
  lock.lock();
  for (Socket& socket : sockets_) {
    socket.Shutdown();
  }
}

}  // namespace tensorlease::internal
