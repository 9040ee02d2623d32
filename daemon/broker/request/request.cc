// The first half of Request: from its arrival until it is sent upstream.
#include "broker/request/request.h"

#include <algorithm>

#include "base/text.h"
#include "broker/lease/staging.h"

namespace tensorlease::daemon {
namespace {

Result<> CheckNeedsNoSession(const Job& job) {
  if (job.number != 0 || (job.step && !job.step->sequence.shared()) || !job.slices.empty()) {
    return Fail(v1::REASON_SESSION_UNKNOWN,
                "slices, request numbers and sequences that are not shared need a session: call "
                "OpenSession, and present its token");
  }
  return {};
}

Error QueueTimeout(const Job& job) {
  return MakeError(v1::REASON_OVERLOADED,
                   "model {} was busy for longer than the queue timeout of {}", Quoted(job.model),
                   FormatTimeout(DurationFromMicros(job.queue_timeout_us)));
}

}  // namespace

Request::Request(Requests& requests, const Caller& caller, Job job,
                 std::shared_ptr<Payload> payload)
    : requests_(requests),
      caller_(caller),
      job_(std::move(job)),
      payload_(std::move(payload)),
      arrived_(context_.scheduler.Now()),
      deadline_(job_.timeout_us == 0 ? TimePoint::max()
                                     : arrived_ + DurationFromMicros(job_.timeout_us)) {}

void Request::Start(const Result<std::shared_ptr<Session>>& session) {
  // Its caller may have given up while it was held.
  if (state_ != State::kHeld) {
    return;
  }
  state_ = State::kChecking;
  started_ = context_.scheduler.Now();
  place_in_unsettled_ = requests_.unsettled.insert(requests_.unsettled.end(), shared_from_this());
  session_ = session.value_or(nullptr);
  if (MayGoOn(session ? Admit() : Forward(session))) {
    // Hold a reference during the call, since the request may settle and drop its payload
    // meanwhile.
    std::shared_ptr(payload_)->Start(shared_from_this());
  }
}

// Takes the request's number, pins and queue position on arrival, so that their order is kept.
Result<> Request::Admit() {
  const Bill bill = context_.quotas.ForOne(Resource::kRequests, caller_.uid, session_.get());
  ASSIGN_OR_RETURN(paid, PayIfItFits(bill));
  charges_ = std::move(paid);
  if (session_ == nullptr) {
    RETURN_IF_ERROR(CheckNeedsNoSession(job_));
  } else {
    ASSIGN_OR_RETURN(place, session_->requests.Add(this, job_.number));
    place_in_session_ = place;
    ASSIGN_OR_RETURN(pins, PinSlices(*session_, job_.slices));
    pins_ = std::move(pins);
  }
  if (job_.step) {
    turn_ = requests_.sequences.Join(Owner(), caller_.uid, job_);
  }
  if (job_.order != 0) {
    place_in_order_ = requests_.orders.emplace(std::pair(job_.order, job_.model), this);
  }
  return {};
}

bool Request::TakeModel(const Result<std::shared_ptr<const Model>>& model) {
  if (!MayGoOn(WithoutValue(model))) {
    return false;
  }
  state_ = State::kPreparing;
  model_ = *model;
  const std::string& name = model_->info.name();
  tally_ = &requests_.stats.Of(job_.model, /*exists=*/!name.empty());
  queue_ = &requests_.queues.try_emplace(name, context_.scheduler).first->second;
  return true;
}

void Request::SendInTurn(Result<Plan> plan) {
  if (!MayGoOn(WithoutValue(plan))) {
    return;
  }
  state_ = State::kWaiting;
  plan_ = std::move(*plan);
  dispatch_.channel = plan_.channel;
  if (job_.step && job_.step->lenient && model_->stateful_models.empty()) {
    // To a stateless model, the sequence id is an ordinary parameter.
    turn_.reset();
  } else if (job_.step) {
    // Leave the send order, since a start may wait for a slot that only later requests can free.
    LeaveOrder();
  }
  Proceed();
}

void Request::Proceed() {
  if (state_ != State::kWaiting) {
    return;
  }
  if (!HasTurn()) {
    if (state_ == State::kWaiting && job_.queue_timeout_us > 0 && !queue_timer_) {
      queue_timer_ = context_.scheduler.After(DurationFromMicros(job_.queue_timeout_us),
                                              [this] { Abandon(QueueTimeout(job_)); });
    }
    return;
  }
  queue_timer_.reset();
  if (!HasRoomForReply() || !HasRegions()) {
    // These waits can be long, so give up the model's ticket meanwhile.
    ticket_.reset();
  } else if (MayGoOn(FillInDispatch())) {
    state_ = State::kLeaving;
    if (plan_.staged_input_bytes > 0 || plan_.staged_output_bytes > 0) {
      TakeStagingMemory();
    }
    std::shared_ptr(payload_)->Send();
  }
}

bool Request::HasTurn() {
  if (turn_ != nullptr) {
    if (!turn_->MayGo(plan_)) {
      turn_->WhenChanged(ProceedLater());
      return false;
    }
    return true;
  }
  if (place_in_order_ && requests_.orders.lower_bound((*place_in_order_)->first)->second != this) {
    return false;
  }
  // Sequences and streams hold a model for as long as they like, so a cap could deadlock them.
  if (plan_.streams) {
    return true;
  }
  if (ticket_ == nullptr) {
    auto joined = queue_->Join(*model_, SettingsFor(context_.config, model_->info.name()),
                               {.session = Owner(),
                                .priority = job_.priority,
                                .deadline = deadline_,
                                .may_expire = job_.queue_timeout_us > 0,
                                .wake = ProceedLater()});
    if (!joined) {
      ++requests_.shed;
      Abandon(std::move(joined.error()));
      return false;
    }
    ticket_ = std::move(*joined);
  }
  return ticket_ != nullptr && ticket_->IsAdmitted();
}

bool Request::HasRoomForReply() {
  if (!reply_slot_ && job_.pacer != nullptr && plan_.reply_bytes) {
    dispatch_.defers_reply = plan_.reply_size_is_open && plan_.may_defer_reply &&
                             plan_.channel == 0 && job_.pacer->MustDefer(model_->info.name());
    if (dispatch_.defers_reply) {
      return true;
    }
    // Starts may be waiting in the upstream for the slot that this step's sequence holds.
    const bool continues_sequence = turn_ != nullptr && turn_->IsOpen();
    reply_slot_.emplace(job_.pacer, context_.scheduler, model_->info.name(),
                        ReplyPacer::Slot::Claim{.guessed_bytes = *plan_.reply_bytes,
                                                .is_declared = !plan_.reply_size_is_open,
                                                .goes_first = continues_sequence});
  }
  if (reply_slot_ && !reply_slot_->IsAdmitted()) {
    reply_slot_->WhenAdmitted(ProceedLater());
    return false;
  }
  return true;
}

bool Request::HasRegions() {
  const auto pin = std::ranges::find_if_not(
      pins_, [](const Pin& pin) { return pin.In().IsReady() && !pin.OverlapsAbandonedRequest(); });
  if (pin == pins_.end()) {
    return true;
  }
  if (pin->In().IsReady()) {
    pin->In().AfterChange(ProceedLater());
    return false;
  }
  pin->In().WhenReady(IfAlive(weak_from_this(), [](Request& self, const Result<>& ready) {
    if (self.state_ == State::kWaiting && self.MayGoOn(ready)) {
      self.Proceed();
    }
  }));
  return false;
}

Result<> Request::FillInDispatch() {
  dispatch_.region_names.clear();
  for (const Pin& pin : pins_) {
    Region& region = pin.In();
    if (region.IsCopied() || dispatch_.region_names.emplace(region.Id(), region.Name()).second) {
      // A file that has been truncated would kill the upstream with a bus error.
      RETURN_IF_ERROR(region.Verify());
    }
  }
  RETURN_IF_ERROR(context_.upstream.Available());
  return job_.step ? BeginStep(*job_.step) : Result<>();
}

Result<> Request::BeginStep(const Job::Step& step) {
  if (turn_ == nullptr) {
    dispatch_.sequence_id = dispatch_.sequence_id.value_or(NameOf(step.sequence));
    dispatch_.sequence_start = step.start;
    return {};
  }
  Result<> begun = turn_->Begin(job_, *model_, plan_, dispatch_);
  if (!begun && begun.error().reason() == v1::REASON_SEQUENCE_NOT_STARTED && step.lenient &&
      model_->IsEnsemble()) {
    // Only the upstream knows which ensemble step objects, so send it with an id that no sequence
    // has.
    turn_.reset();
    dispatch_ = {.region_names = std::move(dispatch_.region_names),
                 .sequence_id = requests_.sequences.PickId(step.sequence.has_text_id())};
    return {};
  }
  return begun;
}

void Request::TakeStagingMemory() {
  const auto is_copied = [](const Pin& pin) { return pin.In().IsCopied(); };
  // A request is sent again only once, so its second try must not depend on this memory.
  if (session_ == nullptr || resent_ || !context_.upstream.SharesHostMemory() ||
      std::ranges::any_of(pins_, is_copied)) {
    return;
  }
  const uint64_t byte_size = plan_.staged_input_bytes + plan_.staged_output_bytes;
  Region* region = StagingMemoryFor(requests_.regions, session_, byte_size);
  if (region == nullptr) {
    return;
  }
  const ByteRange inputs = {.size = plan_.staged_input_bytes};
  const ByteRange outputs = {.offset = inputs.End(), .size = plan_.staged_output_bytes};
  pins_.push_back(region->Hold(inputs, Access::kRead).value());
  pins_.push_back(region->Hold(outputs, Access::kWrite).value());
  dispatch_.region_names.emplace(region->Id(), region->Name());
  dispatch_.is_staged = true;
}

// The staging memory will not be reused, so the request need not wait for a fence.
void Request::DiscardStagingMemory() {
  if (std::exchange(dispatch_.is_staged, false)) {
    Region& region = pins_.back().In();
    dispatch_.region_names.erase(region.Id());
    region.Release();
    pins_.pop_back();
    pins_.pop_back();
  }
}

void Request::NoteSent() {
  state_ = State::kSent;
  outcome_ = v1::OUTCOME_UNKNOWN;
  sent_ = context_.scheduler.Now();
  silent_since_ = sent_;
  for (const Pin& pin : pins_) {
    pin.SetAbandoned(deadline_);
    if (model_->IsEnsemble() && context_.upstream.EnsemblesFailEarly()) {
      pin.SetSentToEnsemble();
    }
  }
  if (turn_ != nullptr) {
    turn_->NoteSent();
  }
  LeaveOrder();
}

bool Request::MayGoOn(Result<> so_far) {
  if (so_far && turn_ != nullptr && turn_->MustNotBeSent()) {
    so_far = Failure(turn_->NotSent());
  }
  if (so_far && !answered_) {
    return true;
  }
  if (!answered_) {
    requests_.regions.NoteFault(so_far.error());
    CountReply(/*failed=*/true);
    state_ = State::kWaiting;
    Abandon(so_far.error());
  }
  Settle();
  return false;
}

Task Request::ProceedLater() {
  return [weak = weak_from_this()] {
    if (const std::shared_ptr<Request> self = weak.lock()) {
      self->Proceed();
    }
  };
}

void Request::LeaveOrder() {
  if (const auto place = std::exchange(place_in_order_, std::nullopt)) {
    const auto left = requests_.orders.extract(*place);
    const auto [first, end] = requests_.orders.equal_range(left.key());
    if (first != end) {
      context_.scheduler.Soon(first->second->ProceedLater());
    }
  }
}

}  // namespace tensorlease::daemon
