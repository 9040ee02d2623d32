#include "sequence_progress.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

#include "frames.h"
#include "messages.h"

namespace tensorlease::internal {
namespace {

Error SequenceEnded() {
  return Refusal(Reason::kSequenceNotStarted, "this sequence has ended. Open another.");
}

Error StepMissed(const Error& cause) {
  if (cause.reason() == Reason::kSequenceStepMissed) {
    return cause;
  }
  return Refusal(Reason::kSequenceStepMissed,
                 "an earlier step of this sequence did not run, so no later one can. Open another "
                 "sequence. That step failed with: " +
                     std::string(cause.what()));
}

}  // namespace

SequenceProgress::Turn::Turn(SequenceProgress& progress, Deadline deadline,
                             const std::stop_token& cancel)
    : progress_(progress) {
  std::unique_lock lock(progress_.mutex_);
  if (progress_.closed_) {
    throw SequenceEnded();
  }
  Callers& callers = progress_.callers_;
  queued_ = !callers.empty();
  place_ = callers.insert(callers.end(), progress_.missed_);
  const auto decided = [&] { return place_ == callers.begin() || place_->has_value(); };
  if (!decided() && !progress_.changed_.wait_until(lock, cancel, deadline.time(), decided)) {
    *place_ =
        deadline.GaveUp(cancel.stop_requested(), "behind another thread's step of this sequence");
    progress_.FailCallersFrom(std::next(place_), place_->value());
  }
  if (const std::optional<Error> refusal = *place_) {
    lock.unlock();
    Leave();
    throw Error(*refusal);
  }
}

void SequenceProgress::Turn::Fail(const Error& error) {
  const std::scoped_lock lock(progress_.mutex_);
  progress_.NoteIfGivenUp(error);
  const bool alone = !queued_ && progress_.callers_.size() == 1;
  if (error.outcome() == Outcome::kNotRun &&
      (!alone || error.reason() == Reason::kSequenceStepMissed)) {
    progress_.FailCallersFrom(place_, error);
  }
}

void SequenceProgress::Turn::LeaveInFlight() {
  const std::scoped_lock lock(progress_.mutex_);
  Step& step = *progress_.latest_;
  step.unawaited = true;
  progress_.Count(step);
  if (step.why_not_run) {
    progress_.FailCallersFrom(place_, *step.why_not_run);
  }
}

void SequenceProgress::Turn::Leave() {
  std::unique_lock lock(progress_.mutex_);
  progress_.callers_.erase(place_);
  progress_.changed_.notify_all();
  if (progress_.callers_.empty() && progress_.when_idle_) {
    const std::function<void()> when_idle = std::exchange(progress_.when_idle_, nullptr);
    lock.unlock();
    when_idle();
  }
}

void SequenceProgress::AddStep(RequestBuilder& request) {
  const std::scoped_lock lock(mutex_);
  if (const std::optional<Error>& refusal = callers_.front()) {
    throw Error(*refusal);
  }
  if (last_step_made_) {
    throw SequenceEnded();
  }
  if (request.message.sequence().has_handle()) {
    request.message.set_sequence_start_if_closed(true);
  } else if (!begun_ && in_flight_ == 0) {
    // The caller's id may be open already, and this step must not join that sequence.
    request.message.set_sequence_start(true);
    // The end of the last sequence with this id may still be on its way.
    request.in_order = true;
  }
  if (last_sent_ != last_ran_) {
    request.message.set_previous_step(last_sent_);
    request.in_order = true;
  }
  ++in_flight_;
  latest_ = std::make_shared<Step>(Step{.last = request.message.sequence_end()});
  request.on_send = [step = latest_](std::uint64_t number) { step->number = number; };
  request.on_finish = [self = shared_from_this(), step = latest_](
                          const std::optional<Error>& error) { self->Finish(*step, error); };
}

// Later steps depend on this one if it may have run, or if its caller did not wait for it.
void SequenceProgress::Count(const Step& step) {
  last_sent_ = step.number;
  last_step_made_ = step.last;
}

void SequenceProgress::Finish(Step& step, const std::optional<Error>& error) {
  const std::scoped_lock lock(mutex_);
  --in_flight_;
  const Outcome outcome = error ? error->outcome() : Outcome::kRan;
  begun_ |= outcome != Outcome::kNotRun;
  if (outcome != Outcome::kNotRun && !step.unawaited) {
    Count(step);
  }
  if (outcome == Outcome::kRan) {
    last_ran_ = std::max(last_ran_, step.number);
    over_ |= step.last;
    given_up_ = false;
  }
  if (!error) {
    return;
  }
  NoteIfGivenUp(*error);
  if (outcome == Outcome::kNotRun && step.unawaited) {
    FailCallersFrom(callers_.begin(), *error);
  } else if (outcome == Outcome::kNotRun) {
    step.why_not_run = error;
  }
}

void SequenceProgress::NoteIfGivenUp(const Error& error) {
  if (error.reason() == Reason::kTimeout || error.reason() == Reason::kCancelled) {
    given_up_ = true;
    changed_.notify_all();
  }
}

// Also fails all who come later.
void SequenceProgress::FailCallersFrom(Callers::iterator first, const Error& cause) {
  if (!missed_) {
    missed_ = StepMissed(cause);
  }
  std::fill(first, callers_.end(), missed_);
  changed_.notify_all();
}

void SequenceProgress::ForgetNumbers() {
  const std::scoped_lock lock(mutex_);
  last_sent_ = last_ran_ = 0;
}

bool SequenceProgress::HasBegun() {
  const std::scoped_lock lock(mutex_);
  return begun_ || in_flight_ > 0;
}

// Once the sequence has ended, another may be using its id.
bool SequenceProgress::MayBeOpen() const {
  return !over_ && (shared_ || begun_ || in_flight_ > 0);
}

bool SequenceProgress::NeedsEnd() {
  const std::scoped_lock lock(mutex_);
  return MayBeOpen();
}

bool SequenceProgress::Close(Deadline deadline, std::function<void()> when_idle) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  if (changed_.wait_until(lock, deadline.time(), [this] { return callers_.empty(); })) {
    return true;
  }
  when_idle_ = std::move(when_idle);
  return false;
}

bool SequenceProgress::ClaimEnd() {
  const std::scoped_lock lock(mutex_);
  if (!MayBeOpen()) {
    return false;
  }
  over_ = true;
  end_answer_.reset();
  return true;
}

void SequenceProgress::NoteEndAnswered(const v1::Frame& frame) {
  const std::scoped_lock lock(mutex_);
  // The session was forgotten, and a shared sequence is then ended from the next.
  if (WasTurnedAway(frame, v1::REASON_LEASE_LOST)) {
    over_ = false;
  }
  end_answer_ = frame;
  changed_.notify_all();
}

std::optional<v1::Frame> SequenceProgress::AwaitEnd() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return end_answer_ || given_up_; });
  return end_answer_;
}

}  // namespace tensorlease::internal
