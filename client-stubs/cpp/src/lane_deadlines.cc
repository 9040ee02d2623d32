// What a lane does by the clock: it gives calls up, and rings its alarm.
#include <utility>

#include "lane.h"

namespace tensorlease::internal {

void Lane::SetAlarm(Deadline time, std::function<void()> ring) {
  const std::scoped_lock lock(mutex_);
  alarm_ = time;
  ring_ = std::move(ring);
  Wake();
}

Deadline Lane::RingAlarm() {
  std::unique_lock lock(mutex_);
  if (!alarm_.passed()) {
    return alarm_;
  }
  alarm_ = Deadline();
  const std::function<void()> ring = std::move(ring_);
  lock.unlock();
  ring();
  return {};
}

void Lane::CheckBy(Deadline time) {
  if (time.time() < next_check_.time()) {
    next_check_ = time;
    Wake();
  }
}

Deadline Lane::GiveUpOverdue() {
  Failures failures;
  std::unique_lock lock(mutex_);
  if (next_check_.passed()) {
    next_check_ = Deadline();
    calls_.Sift([&](Call& call) { return GiveUpIfOverdue(call, failures); });
  }
  const Deadline due = next_check_;
  lock.unlock();
  failures.Tell();
  return due;
}

// Says whether the call can go. One that was sent keeps its place until the daemon has answered.
bool Lane::GiveUpIfOverdue(Call& call, Failures& failures) {
  if (!call.sent_up_to) {
    if (const std::optional<Error> why = WhyGiveUp(call)) {
      failures.Add(call, RefusedFrame(*why));
      call.cancelled = true;
      return refusal_ || call.options.delivery != Delivery::kEvenIfGivenUp;
    }
    next_check_ = Earlier(next_check_, Earlier(call.daemon_by, call.request.deadline()));
  } else if (call.handler && call.answer_by.passed()) {
    failures.Add(call, BrokenFrame(Unanswered(call.cancelled)));
    if (!std::exchange(call.cancelled, true)) {
      Post(CancelFrame(call.number));
    }
  } else if (call.handler) {
    next_check_ = Earlier(next_check_, call.answer_by);
  }
  return false;
}

// For a call that is unsent.
std::optional<Error> Lane::WhyGiveUp(const Call& call) const {
  if (call.options.kind == CallKind::kRelease) {
    return socket_ ? std::nullopt : refusal_;
  }
  if (refusal_) {
    return refusal_;
  }
  if (!call.cancelled && !call.request.deadline().passed() && !call.daemon_by.passed()) {
    return std::nullopt;
  }
  return admitted_ ? GaveUp(call.cancelled, "while waiting for its turn behind earlier calls")
                   : GaveUpWaiting(call.cancelled, call.request.deadline());
}

}  // namespace tensorlease::internal
