// A connection's timers: call deadlines and the alarm.
#include <utility>

#include "connection.h"

namespace tensorlease::internal {

void Connection::SetAlarm(Deadline time, std::function<void()> action) {
  const std::scoped_lock lock(mutex_);
  alarm_ = time;
  on_alarm_ = std::move(action);
  Wake();
}

Deadline Connection::RunAlarm() {
  std::unique_lock lock(mutex_);
  if (!alarm_.passed()) {
    return alarm_;
  }
  alarm_ = Deadline();
  const std::function<void()> action = std::move(on_alarm_);
  lock.unlock();
  action();
  return {};
}

void Connection::CheckBy(Deadline time) {
  if (time.time() < next_check_.time()) {
    next_check_ = time;
    Wake();
  }
}

Deadline Connection::GiveUpOverdue() {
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

// Returns whether the call can be removed. One that was sent stays open until the daemon answers.
bool Connection::GiveUpIfOverdue(Call& call, Failures& failures) {
  if (!call.sent_up_to) {
    if (const std::optional<Error> why = WhyGiveUp(call)) {
      failures.Add(call, RefusedFrame(*why));
      call.cancelled = true;
      return refusal_ || call.options.delivery != Delivery::kEvenIfGivenUp;
    }
    next_check_ = Earlier(next_check_, Earlier(call.daemon_by, call.request.deadline()));
  } else if (call.handler && call.answer_by.passed()) {
    failures.Add(call, BrokenFrame(Unanswered(call.cancelled, call.request.deadline())));
    if (!std::exchange(call.cancelled, true)) {
      Post(CancelFrame(call.number));
    }
  } else if (call.handler) {
    next_check_ = Earlier(next_check_, call.answer_by);
  }
  return false;
}

// For a call that is unsent.
std::optional<Error> Connection::WhyGiveUp(const Call& call) const {
  if (call.options.kind == CallKind::kRelease) {
    return socket_ ? std::nullopt : refusal_;
  }
  if (refusal_) {
    return refusal_;
  }
  const Deadline deadline = call.request.deadline();
  if (!call.cancelled && !deadline.passed() && !call.daemon_by.passed()) {
    return std::nullopt;
  }
  return admitted_
             ? deadline.GaveUp(call.cancelled, "while waiting for its turn behind earlier calls")
             : GaveUpWaiting(call.cancelled, deadline);
}

}  // namespace tensorlease::internal
