// One step of a sequence: when it may go, whether it is allowed, and what it leaves behind.
#include <algorithm>

#include "base/text.h"
#include "broker/sequence/sequences.h"

namespace tensorlease::daemon {

Sequences::Turn::Turn(Sequences& sequences, Sequence& sequence, SessionId caller)
    : sequences_(sequences), sequence_(sequence), caller_(caller) {
  sequence_.has_overlapped |= !sequence_.begun.empty() || !sequence_.waiting.empty();
  place_ = sequence_.waiting.insert(sequence_.waiting.end(), this);
  sequence_.expiry.reset();
  sequences_.lost_.erase(sequence_.lost_serial);
  ++sequences_.turns_;
}

Sequences::Turn::~Turn() {
  if (fails_next_ && has_begun_) {
    sequence_.last_steps[Number(caller_)] = step_before_;
  }
  if (fails_next_) {
    FailNext();
  }
  (has_begun_ ? sequence_.begun : sequence_.waiting).erase(place_);
  sequence_.abandoned -= is_abandoned_ ? 1 : 0;
  --sequences_.turns_;
  sequences_.Review(sequence_);
}

void Sequences::Turn::FailNext() {
  fails_next_ = false;
  const auto fail_first = [this](auto from, std::list<Turn*>& part) {
    const auto next = std::ranges::find(from, part.end(), caller_, &Turn::caller_);
    if (next != part.end()) {
      (*next)->follows_missed_step_ = true;
    }
    return next != part.end();
  };
  std::list<Turn*>& waiting = sequence_.waiting;
  if (!has_begun_) {
    fail_first(std::next(place_), waiting);
  } else if (!fail_first(std::next(place_), sequence_.begun)) {
    fail_first(waiting.begin(), waiting);
  }
}

uint64_t Sequences::Turn::ChannelFor(const Plan& plan) const {
  return plan.channel_is_optional && !sequence_.has_overlapped ? 0 : plan.channel;
}

bool Sequences::Turn::MayGo(const Plan& plan) const {
  if (has_begun_ || sequence_.waiting.front() != this) {
    return has_begun_;
  }
  if (sequence_.begun.empty()) {
    return true;
  }
  // Replies cannot be refused, so limit the bytes in flight. Streams are paced by their readers.
  constexpr uint64_t kMostBytesDue = uint64_t{2} << 20;
  const uint64_t each = std::max(plan.reply_bytes.value_or(0), sequence_.last_reply.inline_bytes);
  const bool has_room =
      plan.streams || sequence_.begun.size() < 2 || sequence_.begun.size() * each < kMostBytesDue;
  // Wait after a step has timed out, or a retry loop would pile up steps in the upstream.
  const Turn& last = *sequence_.begun.back();
  return has_room && sequence_.abandoned == 0 && last.is_sent_ && !last.ends_ &&
         last.channel_ != 0 && last.channel_ == ChannelFor(plan);
}

bool Sequences::Turn::IsOpen() const {
  return sequence_.state == State::kOpen ||
         (!sequence_.begun.empty() && sequence_.begun.back()->serial_ > sequence_.state_serial);
}

Result<> Sequences::Turn::Begin(const Job& job, const Model& model, const Plan& plan,
                                Dispatch& dispatch) {
  if (has_begun_) {
    return {};
  }
  const Job::Step& step = job.step.value();
  dispatch.sequence_start =
      step.start || (step.start_if_closed && !IsOpen() && sequence_.state == State::kClosed &&
                     !follows_missed_step_ && step.previous == 0);
  if (!dispatch.sequence_start) {
    RETURN_IF_ERROR(CheckContinues(job, dispatch));
  } else if (IsOpen() && !sequence_.key.IsShared() && !step.lenient) {
    return Fail(v1::REASON_SEQUENCE_IN_USE, "{} is open already: end it before starting again",
                sequence_.key.Describe());
  } else {
    RETURN_IF_ERROR(sequences_.Open(sequence_, model));
    sequence_.saved.set_relayed(step.lenient);
    // Save the sequence before its start is sent, so that the next daemon can end it after a crash.
    if (!IsOpen()) {
      Remember(model, plan, job.version);
    }
    sequences_.Save(sequence_);
  }
  follows_missed_step_ = false;
  dispatch.is_step = true;
  dispatch.sequence_id = sequence_.id;
  dispatch.channel = ChannelFor(plan);
  MoveToBegun(dispatch.channel, step.end);

  constexpr size_t kMostCallers = 1024;
  if (sequence_.last_steps.size() >= kMostCallers) {
    sequence_.last_steps.erase(sequence_.last_steps.begin());
  }
  uint64_t& last_step = sequence_.last_steps[Number(caller_)];
  step_before_ = std::exchange(last_step, job.number != 0 ? job.number : last_step);
  return {};
}

Error Sequences::Turn::NotSent() const {
  return MakeError(
      v1::REASON_SEQUENCE_STEP_MISSED,
      "an earlier step of {} did not run, so this one was not sent. Its error says why",
      sequence_.key.Describe());
}

Result<> Sequences::Turn::CheckContinues(const Job& job, Dispatch& dispatch) const {
  const Job::Step& step = job.step.value();
  if (sequence_.state == State::kLost && !IsOpen()) {
    return Fail(v1::REASON_SEQUENCE_LOST, "{} is lost: start a new one", sequence_.key.Describe());
  }
  const auto last = sequence_.last_steps.find(Number(caller_));
  const uint64_t last_run = last != sequence_.last_steps.end() ? last->second : 0;
  const bool missed = follows_missed_step_ || (step.previous != 0 && step.previous != last_run);
  if (missed && (IsOpen() || !step.lenient)) {
    return Failure(NotSent());
  }
  if (!IsOpen()) {
    return Fail(v1::REASON_SEQUENCE_NOT_STARTED, "{} is not open: its first step must be a start",
                sequence_.key.Describe());
  }
  // Stay on one version. Each version has its own slots, and the latest may change in mid-sequence.
  dispatch.version = sequence_.saved.outline().version();
  if (!job.version.empty() && !dispatch.version.empty() && job.version != dispatch.version) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} runs on version {}, not {}",
                sequence_.key.Describe(), dispatch.version, job.version);
  }
  return {};
}

void Sequences::Turn::MoveToBegun(uint64_t channel, bool ends) {
  sequence_.begun.splice(sequence_.begun.end(), sequence_.waiting, place_);
  has_begun_ = true;
  channel_ = channel;
  ends_ = ends;
}

void Sequences::Turn::NoteSent() {
  is_sent_ = true;
  sequences_.Review(sequence_);
}

void Sequences::Turn::NoteAbandoned() {
  if (has_begun_ && !std::exchange(is_abandoned_, true)) {
    ++sequence_.abandoned;
  }
}

void Sequences::Turn::Record(const Job& job, const Model& model, const Plan& plan,
                             const Dispatch& dispatch, Result<Receipt>& reply) {
  const v1::Reason reason = reply ? v1::REASON_UNSPECIFIED : reply.error().reason();
  const bool ran = reply || (reply.error().outcome() != v1::OUTCOME_NOT_RUN &&
                             reason != v1::REASON_SEQUENCE_LOST);
  // After a broken call no one knows which steps the model's state includes.
  const bool broke = !reply && !reply.error().settled();
  const bool is_our_failure =
      reason == v1::REASON_UPSTREAM_UNAVAILABLE || reason == v1::REASON_REGISTRATION_FAILED;
  if (follows_missed_step_ || (!ran && (!sequence_.IsLenient() || is_our_failure))) {
    FailNext();
  }
  fails_next_ = false;
  if (!ran && sequence_.last_steps[Number(caller_)] == job.number) {
    sequence_.last_steps[Number(caller_)] = step_before_;
  }

  if (serial_ > sequence_.state_serial && ran) {
    sequence_.state_serial = serial_;
    const bool stays_lost = sequence_.state == State::kLost && !dispatch.sequence_start;
    if (!broke && ends_) {
      sequence_.state = State::kClosed;
    } else {
      sequence_.state = broke || stays_lost || follows_missed_step_ ? State::kLost : State::kOpen;
    }
    sequence_.last_reply = reply.value_or(sequence_.last_reply);
    Remember(model, plan,
             reply && !reply->version.empty() ? reply->version
                                              : std::max(dispatch.version, job.version));
  } else if (reason == v1::REASON_SEQUENCE_LOST && sequence_.state == State::kOpen) {
    sequence_.state = sequence_.IsLenient() ? State::kClosed : State::kLost;
  }
  sequences_.Save(sequence_);

  if (follows_missed_step_ && !broke) {
    const Error missed = MakeError(v1::REASON_SEQUENCE_STEP_MISSED,
                                   "an earlier step of {} did not run. Its error says why",
                                   sequence_.key.Describe());
    reply = Failure(Settled(missed, ran ? v1::OUTCOME_RAN : v1::OUTCOME_NOT_RUN));
  }
}

void Sequences::Turn::Remember(const Model& model, const Plan& plan, const std::string& version) {
  v1::InferRequest& ending = *sequence_.saved.mutable_outline();
  ending = plan.ending;
  ending.set_model(sequence_.key.model);
  ending.set_version(version);
  sequence_.saved.set_decoupled(model.info.decoupled());
  sequence_.saved.set_idle_limit_us(model.sequence_idle_limit.count());
}

}  // namespace tensorlease::daemon
