#include "direct.h"

#include <algorithm>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// Each costs the daemon descriptors, and with this many callers a wake-up no longer matters.
constexpr std::size_t kMostLines = 8;

std::optional<v1::Frame> AwaitReply(Socket& line, std::uint64_t call,
                                    const std::stop_token& cancel) {
  const std::stop_callback on_cancel(cancel, [&line, call, origin = Origin()] {
    if (!origin.inherited()) {
      line.SendAll(CancelFrame(call));
    }
  });
  return line.AwaitFrame();
}

}  // namespace

std::optional<v1::Frame> DirectLines::Call(std::string_view method, const Message& request,
                                           const std::stop_token& cancel) {
  const std::uint64_t call = next_call_++;
  const std::string bytes = RequestFrame(call, method, request);
  Socket* line = Borrow();
  if (line == nullptr) {
    return std::nullopt;
  }
  if (!line->SendAll(bytes)) {
    Discard(line, DaemonGone());
    return std::nullopt;
  }
  std::optional<v1::Frame> frame = AwaitReply(*line, call, cancel);
  if (!frame || frame->call() != call) {
    return Discard(line, frame ? DaemonGone(frame->error().message()) : DaemonGone());
  }
  GiveBack(line);
  return frame;
}

Socket* DirectLines::Borrow() {
  const std::scoped_lock lock(mutex_);
  if (!idle_.empty()) {
    Socket* line = idle_.back();
    idle_.pop_back();
    return line;
  }
  if (!can_dial_ || lines_.size() >= kMostLines) {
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
  if (!closed_) {
    idle_.push_back(line);
  }
}

// Returns the frame that stands for the line's missing reply.
v1::Frame DirectLines::Discard(Socket* line, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  lines_.remove_if([line](const Socket& other) { return &other == line; });
  return BrokenFrame(closed_ ? ClosedMidCall() : cause);
}

void DirectLines::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  can_dial_ = false;
  lines_.remove_if(
      [this](const Socket& line) { return std::ranges::find(idle_, &line) != idle_.end(); });
  idle_.clear();
  for (Socket& line : lines_) {
    line.Shutdown();
  }
}

}  // namespace tensorlease::internal
