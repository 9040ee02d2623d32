// The second half of Request: from the reply or the caller's cancellation until it has settled.
#include <algorithm>
#include <functional>

#include "broker/request/request.h"

namespace tensorlease::daemon {

void Request::ReadWhenRoom(Task read) {
  // The model is free, however long this client takes to read.
  if (ticket_ != nullptr) {
    ticket_->NoteDone(/*has_reply=*/true);
  }
  silent_since_.reset();
  read_reply_ = std::move(read);
  reply_slot_.emplace(answered_ ? requests_.abandoned : job_.pacer, context_.scheduler,
                      model_->info.name(), ReplyPacer::Slot::Claim{.is_deferred = true});
  reply_slot_->WhenAdmitted([self = shared_from_this()] {
    if (self->read_reply_) {
      std::exchange(self->read_reply_, nullptr)();
    }
  });
}

Task Request::TakePart(uint64_t inline_bytes, Task more) {
  outcome_ = v1::OUTCOME_RAN;
  silent_since_.reset();
  if (reply_slot_) {
    // A bare final flag says nothing of how large the responses are.
    if (inline_bytes > 0) {
      reply_slot_->NoteReply(inline_bytes);
    }
    reply_slot_->Pause();
  }
  if (dispatch_.channel != 0) {
    // Do not pace this stream, because that would also block the others on its channel.
    reply_slot_.reset();
  }
  return [weak = weak_from_this(), more = std::move(more)]() mutable {
    const std::shared_ptr<Request> self = weak.lock();
    if (self != nullptr) {
      self->silent_since_ = self->context_.scheduler.Now();
    }
    if (self != nullptr && self->reply_slot_) {
      self->reply_slot_->WhenAdmitted(std::move(more));
    } else {
      more();
    }
  };
}

bool Request::TakeReply(Result<Receipt> reply) {
  if (!reply && MayResend(reply.error())) {
    Resend();
    return false;
  }
  upstream_time_ = context_.scheduler.Now() - sent_;
  if (turn_ != nullptr) {
    turn_->Record(job_, *model_, plan_, dispatch_, reply);
  }
  if (!reply) {
    OnFailure(std::move(reply.error()));
    return false;
  }
  outcome_ = v1::OUTCOME_RAN;
  if (ticket_ != nullptr) {
    ticket_->NoteDone(/*has_reply=*/true);
  }
  if (reply_slot_ && !plan_.streams) {
    reply_slot_->NoteReply(reply->inline_bytes);
  }
  if (model_->IsEnsemble()) {
    requests_.regions.kept.NoteSuccess(model_->info.name(), sent_);
  }
  if (!MayGoOn({})) {
    return false;
  }
  queue_->Forgive(Owner());
  state_ = State::kFinishing;
  return true;
}

// The upstream lost a region before we noticed, so the request provably never ran.
bool Request::MayResend(const Error& error) const {
  return error.reason() == v1::REASON_REGISTRATION_FAILED && !dispatch_.region_names.empty() &&
         !resent_ && (turn_ == nullptr || turn_->IsLastBegun());
}

void Request::Resend() {
  resent_ = true;
  outcome_ = v1::OUTCOME_NOT_RUN;
  state_ = State::kWaiting;
  if (turn_ != nullptr) {
    turn_->NoteUnsent();
  }
  FenceRegions([] {});
  DiscardStagingMemory();
  if (MayGoOn({})) {
    Proceed();
  }
}

void Request::OnFailure(Error error) {
  if (outcome_ != v1::OUTCOME_RAN) {
    outcome_ = error.outcome();
  }
  // A stream that its caller has closed ends in an error too.
  CountReply(/*failed=*/!answered_);
  if (ticket_ != nullptr) {
    ticket_->NoteDone(/*has_reply=*/false);
  }
  KeepRegionsForOtherSteps(error);
  if (!error.settled()) {
    DiscardStagingMemory();
  }
  const bool has_regions = !dispatch_.region_names.empty();
  if (has_regions && error.reason() == v1::REASON_REGISTRATION_FAILED) {
    FenceRegions([] {});
    error = MakeError(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton lost the request's regions");
  } else if (has_regions && !error.settled()) {
    state_ = State::kFencing;
    turn_.reset();
    FenceRegions(std::bind_front(&Request::OnFenced, shared_from_this()));
    Abandon(std::move(error));
    return;
  }
  MayGoOn(Failure(std::move(error)));
}

void Request::KeepRegionsForOtherSteps(const Error& error) {
  // Sequential steps have all ended when one fails, unless the failed step is itself an ensemble.
  constexpr std::string_view kPrefix = "in ensemble '";
  const std::string& text = error.upstream_message();
  const bool has_other_steps =
      model_->has_parallel_steps || text.find(kPrefix) != text.rfind(kPrefix);
  if (!has_other_steps || outcome_ == v1::OUTCOME_NOT_RUN ||
      !context_.upstream.EnsemblesFailEarly()) {
    return;
  }
  for (const Pin& pin : pins_) {
    const auto name = dispatch_.region_names.find(pin.In().Id());
    if (!pin.Writes() && name != dispatch_.region_names.end()) {
      pin.In().KeepRegistered(name->second, model_->info.name());
    }
  }
}

void Request::FenceRegions(Task fenced) {
  const auto one_fenced = Countdown(pins_.size(), std::move(fenced));
  for (const Pin& pin : pins_) {
    const auto name = dispatch_.region_names.find(pin.In().Id());
    // A late read harms no one, and unregistering what an ensemble reads may crash the upstream.
    const bool may_stay =
        !pin.Writes() && pin.In().MustStayRegistered() && outcome_ != v1::OUTCOME_NOT_RUN;
    if (name != dispatch_.region_names.end() && !may_stay) {
      pin.In().Fence(name->second, one_fenced);
    } else {
      context_.scheduler.Soon(one_fenced);
    }
  }
}

void Request::OnFenced() {
  if (std::ranges::any_of(pins_, &Pin::Writes)) {
    context_.upstream.ConfirmFence(sent_, std::bind_front(&Request::Settle, shared_from_this()));
  } else {
    Settle();
  }
}

void Request::Finish() {
  if (!std::exchange(answered_, true)) {
    CountEnding(nullptr);
  }
  Settle();
}

void Request::Abandon(Error cause, bool stop_model) {
  const std::shared_ptr<Request> self = shared_from_this();
  if (!std::exchange(answered_, true)) {
    const bool was_queued = ticket_ != nullptr && !ticket_->IsAdmitted();
    requests_.shed += was_queued && cause.reason() != v1::REASON_CANCELLED ? 1 : 0;
    cause.set_outcome(outcome_);
    cause.set_settled(!UsesMemory());
    CountEnding(&cause);
    payload_->Fail(std::move(cause));
  }
  if (!UsesMemory()) {
    Settle();
    return;
  }
  // The client may never read again, so stop waiting for room on its connection.
  reply_slot_.reset();
  if (read_reply_) {
    ReadWhenRoom(std::exchange(read_reply_, nullptr));
  }
  for (const Pin& pin : pins_) {
    pin.SetAbandoned(context_.scheduler.Now());
  }
  if (turn_ != nullptr) {
    turn_->NoteAbandoned();
  }
  if (state_ != State::kSent) {
    return;
  }
  if (ticket_ != nullptr) {
    ticket_->NoteAbandoned();
  }
  if (plan_.streams || (stop_model && MayCancelUpstream())) {
    payload_->Stop();
  }
}

bool Request::MayCancelUpstream() const {
  // The fence that follows would unregister what an ensemble's steps may still read.
  const bool needs_registration =
      (model_->IsEnsemble() && context_.upstream.EnsemblesFailEarly()) ||
      std::ranges::any_of(pins_, [](const Pin& pin) { return pin.In().MustStayRegistered(); });
  // Cancelling one step would take the rest of its sequence with it.
  return turn_ == nullptr && !needs_registration;
}

void Request::WhenSettled(Task settled, std::function<bool()> given_up) {
  // Drop waiters that have gone, or a client that retries on a hung model would fill this list.
  std::erase_if(awaiting_settled_,
                [](const auto& entry) { return entry.second && entry.second(); });
  awaiting_settled_.emplace_back(std::move(settled), std::move(given_up));
}

std::optional<TimePoint> Request::SilentSince() const {
  if (state_ != State::kSent || (reply_slot_ && !reply_slot_->IsAdmitted())) {
    return std::nullopt;
  }
  // A step's stream that has begun to respond may be waiting for the caller's next step.
  if (turn_ != nullptr && outcome_ == v1::OUTCOME_RAN && !job_.step->end && turn_->IsOpen()) {
    return std::nullopt;
  }
  // A request that no one waits for may hang for good in a model that has since been reloaded.
  const bool is_left_over = answered_ && tally_->HasAnsweredSince(sent_);
  return is_left_over ? std::nullopt : silent_since_;
}

void Request::CountReply(bool failed) {
  const std::optional<Duration> upstream = std::exchange(upstream_time_, std::nullopt);
  // A request for an unknown model never ran.
  if (upstream && !model_->info.name().empty()) {
    const TimePoint now = context_.scheduler.Now();
    tally_->AddReply(/*in_daemon=*/now - arrived_ - *upstream, *upstream, failed, now);
  }
}

void Request::CountEnding(const Error* error) {
  const TimePoint now = context_.scheduler.Now();
  Ending ending = error != nullptr ? EndingFor(error->reason()) : Ending::kAnswered;
  // A client's own timer started a moment before ours, and cancels the call when it fires.
  const Duration moment =
      std::max<Duration>(std::chrono::milliseconds(20), DurationFromMicros(job_.timeout_us) / 10);
  if (error != nullptr && error->reason() == v1::REASON_CANCELLED && now + moment > deadline_) {
    ending = Ending::kTimedOut;
  }
  ModelTally& tally = tally_ != nullptr
                          ? *tally_
                          : requests_.stats.Of(job_.model, context_.upstream.HasModel(job_.model));
  tally.AddEnding({.model = job_.model,
                   .id = job_.id,
                   .caller = caller_,
                   .session = session_.get(),
                   .arrived = arrived_,
                   .ended = now,
                   .ending = ending,
                   .error = error});
}

void Request::Settle() {
  const std::shared_ptr<Request> self = shared_from_this();
  if (std::exchange(state_, State::kSettled) == State::kSettled) {
    return;
  }
  CountReply(/*failed=*/false);
  if (place_in_session_) {
    session_->requests.Remove(*place_in_session_);
  }
  LeaveOrder();
  if (place_in_unsettled_) {
    requests_.unsettled.erase(*place_in_unsettled_);
  }
  payload_.reset();
  pins_.clear();
  queue_timer_.reset();
  ticket_.reset();
  turn_.reset();
  reply_slot_.reset();
  charges_.clear();
  session_.reset();
  for (auto& [waiter, given_up] : std::exchange(awaiting_settled_, {})) {
    context_.scheduler.Soon(std::move(waiter));
  }
}

}  // namespace tensorlease::daemon
