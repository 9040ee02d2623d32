#include "direct.h"

#include <poll.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// Each costs the daemon descriptors, and with this many callers a wake-up no longer matters.
constexpr std::size_t kMostLines = 8;

// One call on a line. It blocks no longer than the grace after its deadline or its cancel.
class Exchange {
 public:
  Exchange(Socket* line, Deadline deadline, const std::stop_token* cancel)
      : line_(line), until_(deadline.WithGrace()), cancel_(cancel) {}

  bool gave_up() const { return gave_up_; }

  // Both fail if the daemon is gone, or on giving up.
  bool Send(std::string_view bytes) {
    while (const std::optional<std::size_t> sent = line_->Send(bytes)) {
      bytes.remove_prefix(*sent);
      if (bytes.empty() || !Await(POLLOUT)) {
        break;
      }
    }
    return bytes.empty();
  }

  std::optional<v1::Frame> AwaitReply(std::uint64_t call) {
    const std::stop_callback on_cancel(*cancel_, [line = line_, call, origin = Origin()] {
      if (!origin.inherited()) {
        line->Send(CancelFrame(call));
      }
    });
    std::optional<v1::Frame> frame;
    while (!frame && Await(POLLIN) && line_->Receive()) {
      frame = line_->TakeFrame();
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
    line_->Await(events, next);
    return true;
  }

  Socket* line_;
  Deadline until_;
  const std::stop_token* cancel_;
  bool gave_up_ = false;
};

}  // namespace

bool DirectLines::Call(Request request, const std::stop_token& cancel, const Handler& handler) {
  const std::uint64_t call = next_call_++;
  const std::string bytes = request.Encode(call);
  Socket* line = Borrow();
  if (line == nullptr) {
    return false;
  }
  Exchange exchange(line, request.deadline(), &cancel);
  if (!exchange.Send(bytes)) {
    // The daemon drops a frame that it has only in part.
    Discard(line, DaemonGone());
    if (exchange.gave_up()) {
      throw Unanswered(cancel.stop_requested());
    }
    return false;
  }
  std::optional<v1::Frame> frame = exchange.AwaitReply(call);
  if (exchange.gave_up()) {
    v1::Frame last = Discard(line, Unanswered(cancel.stop_requested()));
    handler(last);
    return true;
  }
  if (!frame || frame->call() != call) {
    // After a cancel, that may be all that was left unread.
    const bool arrived = !line->left_unread() || cancel.stop_requested();
    v1::Frame last = Discard(line, frame ? DaemonGone(frame->error().message()) : DaemonGone());
    if (arrived) {
      handler(last);
    }
    return arrived;
  }
  // The lane knows, or is about to, what has become of the daemon and of the session.
  const bool taken = !WasTurnedAway(*frame, v1::REASON_SHUTTING_DOWN) &&
                     !WasTurnedAway(*frame, v1::REASON_SESSION_UNKNOWN);
  const auto give_back = [this](Socket* borrowed) { GiveBack(borrowed); };
  const std::unique_ptr<Socket, decltype(give_back)> loan(line, give_back);
  if (taken) {
    handler(*frame);
  }
  return taken;
}

Socket* DirectLines::Borrow() {
  const std::scoped_lock lock(mutex_);
  if (!idle_.empty()) {
    Socket* line = idle_.back();
    idle_.pop_back();
    return line;
  }
  if (suspended_ || !can_dial_ || lines_.size() >= kMostLines) {
    return nullptr;
  }
  try {
    return &lines_.emplace_back(path_);
  } catch (const Error&) {
    // The socket may be out of reach by now, as after chroot, while the session is in good health.
    can_dial_ = false;
    return nullptr;
  }
}

void DirectLines::GiveBack(Socket* line) {
  const std::scoped_lock lock(mutex_);
  if (suspended_) {
    lines_.remove_if([line](const Socket& other) { return &other == line; });
  } else {
    idle_.push_back(line);
  }
}

// Returns the frame that stands for the line's missing reply.
v1::Frame DirectLines::Discard(Socket* line, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  lines_.remove_if([line](const Socket& other) { return &other == line; });
  return BrokenFrame(closed_ ? ClosedMidCall() : cause);
}

void DirectLines::Suspend() {
  const std::scoped_lock lock(mutex_);
  suspended_ = true;
  lines_.remove_if(
      [this](const Socket& line) { return std::ranges::find(idle_, &line) != idle_.end(); });
  idle_.clear();
}

bool DirectLines::IsQuiet() {
  const std::scoped_lock lock(mutex_);
  return lines_.empty();
}

void DirectLines::Resume() {
  const std::scoped_lock lock(mutex_);
  suspended_ = closed_;
  can_dial_ = true;
}

void DirectLines::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  lock.unlock();
  Suspend();
  lock.lock();
  for (Socket& line : lines_) {
    line.Shutdown();
  }
}

}  // namespace tensorlease::internal
