#include "broker/inference.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "broker/model_checks.h"
#include "broker/outputs.h"
#include "broker/pinning.h"
#include "broker/request_checks.h"
#include "broker/tensor_size.h"

namespace tensorlease::daemon {
Inference::Inference(InferenceContext& context, const Caller& caller, v1::InferRequest&& request,
                     Answer answer, Relaying relaying)
    : context_(context),
      uid_(caller.uid),
      request_(std::move(request)),
      answer_(std::move(answer)),
      relay_(std::move(relaying.relay)),
      after_(std::move(relaying.after)),
      streaming_(answer_.part != nullptr),
      arrived_(context.scheduler.Now()),
      deadline_(request_.timeout_us() == 0 ? TimePoint::max()
                                           : arrived_ + DurationFromMicros(request_.timeout_us())) {
}

void Inference::Start(const Result<std::shared_ptr<Session>>& session) {
  // Its caller may have given up while it was held.
  if (IsAnswered()) {
    return;
  }
  started_ = context_.scheduler.Now();
  listed_ = context_.unsettled.insert(context_.unsettled.end(), this);
  session_ = session.value_or(nullptr);
  if (Result<> admitted = session ? Admit() : Forward(session); !admitted) {
    Abandon(std::move(admitted.error()));
  } else if (relay_ != nullptr) {
    FindModelToRelayTo();
  } else {
    FindModel();
  }
}

// Everything whose order matters is taken on arrival: the number, the pins, the place in line.
Result<> Inference::Admit() {
  RETURN_IF_ERROR(relay_ != nullptr ? CheckRelayedRequest(request_) : CheckRequest(request_));
  auto charges = PayIfItFits(context_.quotas.ForOne(Resource::kRequests, uid_, session_.get()));
  RETURN_IF_ERROR(charges);
  charges_ = std::move(*charges);
  if (session_ == nullptr) {
    RETURN_IF_ERROR(CheckNeedsNoSession(request_));
  } else {
    RETURN_IF_ERROR(session_->requests.Add(this, request_.number()));
    auto pins = PinSlices(*session_, request_);
    if (!pins) {
      return Forward(pins);
    }
    pins_ = std::move(*pins);
  }
  if (request_.has_sequence()) {
    turn_ = context_.sequences.Join(
        SequenceKey(Owner(), uid_, request_.model(), request_.sequence()), Owner());
  }
  return {};
}

void Inference::FindModel() {
  model_ = context_.upstream.KnownModel(request_.model(), request_.version());
  if (model_ != nullptr && CheckAgainstModel(request_, *model_, streaming_)) {
    ReadInputs();
    return;
  }
  // The model may have been reloaded, so only a fresh description is grounds for a refusal.
  CheckAfresh([self = shared_from_this()](const Result<>& checked) {
    self->Continue(checked, &Inference::ReadInputs);
  });
}

// `done` must keep this request alive.
void Inference::CheckAfresh(Done<> done) {
  auto on_fetched = [this,
                     done = std::move(done)](Result<std::shared_ptr<const Model>> model) mutable {
    if (model) {
      model_ = std::move(*model);
    }
    done(model ? CheckAgainstModel(request_, *model_, streaming_) : Forward(model));
  };
  context_.upstream.FetchModel(request_.model(), request_.version(), std::move(on_fetched));
}

void Inference::FindModelToRelayTo() {
  model_ = context_.upstream.KnownModel(request_.model(), request_.version());
  if (model_ != nullptr) {
    PrepareToRelay();
    return;
  }
  auto on_fetched = [self = shared_from_this()](Result<std::shared_ptr<const Model>> model) {
    // The upstream will say in its own words why there is no such model.
    self->model_ = model.value_or(std::make_shared<const Model>());
    const bool may_go = model || model.error().reason() == v1::REASON_MODEL_UNAVAILABLE;
    self->Continue(may_go ? Result<>() : Forward(model), &Inference::PrepareToRelay);
  };
  context_.upstream.FetchModel(request_.model(), request_.version(), std::move(on_fetched));
}

void Inference::PrepareToRelay() {
  conforms_ = CheckRequest(request_) && CheckAgainstModel(request_, *model_, GoesAsStream());
  if (turn_ != nullptr && !model_->info.stateful() && !model_->IsEnsemble()) {
    // To such a model the id is a parameter like any other.
    sequence_id_ = SequenceKey(Owner(), uid_, request_.model(), request_.sequence()).name;
    turn_.reset();
  }
  Continue(CheckClassifications(request_, *model_), &Inference::AwaitPredecessor);
}

// The upstream runs a stream's requests in order if the model takes one at a time. Here each has a
// call of its own, and calls race.
void Inference::AwaitPredecessor() {
  const std::shared_ptr<Inference> predecessor = after_.lock();
  if (predecessor != nullptr && !predecessor->HasSettled() && model_->capacity == 1 &&
      turn_ == nullptr && !GoesAsStream()) {
    predecessor->WhenSettled(Resume(&Inference::AwaitTurn));
  } else {
    AwaitTurn();
  }
}

void Inference::ReadInputs() {
  NormaliseRequest(request_, *model_);
  // If the client dies, the sequence is ended with its last shape tensors, so keep their values.
  const auto wanted = [this](const v1::Tensor& input) {
    return input.datatype() == v1::DATA_TYPE_BYTES ||
           (turn_ != nullptr && model_->FindInput(input.name()).value()->is_shape_tensor());
  };
  Inspect(*request_.mutable_inputs(), wanted, &Inference::AwaitTurn);
}

void Inference::AwaitTurn() {
  // Sequences and streams hold a model for as long as they like, so a cap could deadlock them.
  if (turn_ != nullptr) {
    turn_->Await(Resume(&Inference::BeginStep));
  } else if (model_->info.decoupled()) {
    AwaitRegions();
    return;
  } else {
    auto ticket = context_.queues.Join(
        *model_, {.session = Owner(), .priority = request_.priority(), .deadline = deadline_},
        Resume(&Inference::AwaitRegions));
    if (!ticket) {
      ++context_.shed;
      Abandon(std::move(ticket.error()));
      return;
    }
    ticket_ = std::move(*ticket);
  }
  if (ticket_ != nullptr && ticket_->IsAdmitted()) {
    AwaitRegions();
  } else if (request_.queue_timeout_us() > 0) {
    queue_timer_ = context_.scheduler.After(DurationFromMicros(request_.queue_timeout_us()),
                                            Resume(&Inference::ExpireInQueue));
  }
}

void Inference::ExpireInQueue() {
  Abandon(MakeError(v1::REASON_OVERLOADED,
                    fmt::format("model {} was busy for longer than the queue timeout of {}",
                                Quoted(request_.model()),
                                FormatDuration(DurationFromMicros(request_.queue_timeout_us())))));
}

void Inference::BeginStep() {
  Result<SequenceId> id = turn_->Begin(request_, *model_, /*relayed=*/relay_ != nullptr);
  Continue(id.map([this](const SequenceId& begun) { sequence_id_ = begun; }),
           &Inference::AwaitRegions);
}

void Inference::AwaitRegions() {
  queue_timer_.reset();
  // Each of these waits can be long, and others may use the model meanwhile.
  const Stage again = turn_ != nullptr ? &Inference::AwaitRegions : &Inference::AwaitTurn;
  if (!HasRoomForReply()) {
    ticket_.reset();
    reply_slot_->WhenAdmitted(Resume(again));
    return;
  }
  for (const Pin& pin : pins_) {
    if (pin.In().IsReady() && !pin.IsHaunted()) {
      continue;
    }
    ticket_.reset();
    if (pin.In().IsReady()) {
      pin.In().Borrowed()->AfterChange(Resume(again));
    } else {
      pin.In().WhenReady([self = shared_from_this(), again](const Result<>& ready) {
        self->Continue(ready, again);
      });
    }
    return;
  }
  Continue(NameRegions().and_then([this] { return context_.upstream.Available(); }),
           &Inference::CopyIn);
}

bool Inference::HasRoomForReply() {
  if (!reply_slot_ && answer_.pacer != nullptr && HasInlineOutputs(request_)) {
    // Starts may be waiting in the upstream for the slot that this step's sequence holds.
    const bool continues_sequence = turn_ != nullptr && !request_.sequence_start();
    reply_slot_.emplace(answer_.pacer, context_.scheduler, model_->info.name(),
                        ReplyPacer::Slot::Request{GuessInlineOutputBytes(request_, *model_),
                                                  /*goes_first=*/continues_sequence});
  }
  return !reply_slot_ || reply_slot_->IsAdmitted();
}

Result<> Inference::NameRegions() {
  region_names_.clear();
  for (const Pin& pin : pins_) {
    if (pin.In().IsCopied() || region_names_.emplace(pin.In().Id(), pin.In().Name()).second) {
      // A file that has been truncated would kill the upstream with a bus error.
      RETURN_IF_ERROR(pin.In().Verify());
    }
  }
  return {};
}

void Inference::ForgetCopies() {
  context_.copied_bytes += copying_ ? copying_->CopiedBytes() : 0;
  copying_.reset();
}

void Inference::CopyIn() {
  ForgetCopies();
  if (std::ranges::none_of(pins_, [](const Pin& pin) { return pin.In().IsCopied(); })) {
    Send();
    return;
  }
  if (Result<> room = copying_.emplace(pins_).Reserve(request_, context_.copying); !room) {
    Abandon(std::move(room.error()));
    return;
  }
  Offload(copying_->Workers(), [this] { return copying_->CopyIn(request_); }, &Inference::Send);
}

void Inference::Send() {
  in_use_ = true;
  outcome_ = v1::OUTCOME_UNKNOWN;
  sent_ = context_.scheduler.Now();
  for (const Pin& pin : pins_) {
    pin.SetAbandoned(deadline_);
    if (model_->IsEnsemble() && context_.upstream.EnsemblesFailEarly()) {
      pin.SetSentToEnsemble();
    }
  }
  const Submission submission = {.request = copying_ ? copying_->ToSend() : request_,
                                 .region_names = &region_names_,
                                 .sequence_id = sequence_id_,
                                 .to_ensemble = model_->IsEnsemble(),
                                 .to_python = model_->info.platform() == "python",
                                 .relay = relay_.get(),
                                 .conforms = conforms_};
  auto on_reply = std::bind_front(&Inference::OnReply, shared_from_this());
  if (!GoesAsStream()) {
    cancel_upstream_ = context_.upstream.Infer(submission, std::move(on_reply));
    return;
  }
  cancel_upstream_ = context_.upstream.Stream(
      submission, std::bind_front(&Inference::OnPart, shared_from_this()),
      [on_reply](Result<> ended) { on_reply(ended.map([] { return v1::InferResponse(); })); });
}

void Inference::Inspect(Tensors& tensors, const TensorFilter& wanted, Stage next) {
  Inspection inspection(tensors, wanted, pins_);
  if (inspection.IsEmpty()) {
    (this->*next)();
    return;
  }
  Scheduler& workers = inspection.Workers();
  Offload(workers, std::bind_front(&Inspection::Run, std::move(inspection)), next);
}

void Inference::Offload(Scheduler& workers, Function<Result<>()> work, Stage next) {
  in_use_ = true;
  workers.Offload(std::move(work), [self = shared_from_this(), next](const Result<>& worked) {
    self->in_use_ = false;
    self->Continue(worked, next);
  });
}

Task Inference::Resume(Stage stage) {
  return [self = shared_from_this(), stage] { self->Continue({}, stage); };
}

void Inference::Continue(const Result<>& so_far, Stage next) {
  Expect(!in_use_, "a request goes on only when no one else has it");
  if (IsAnswered()) {
    Settle();
  } else if (so_far) {
    (this->*next)();
  } else {
    context_.regions.NoteFault(so_far.error());
    Count(/*failed=*/true);
    Abandon(so_far.error());
  }
}

void Inference::Abandon(Error cause, bool stop_model) {
  const std::shared_ptr<Inference> self = shared_from_this();
  if (!IsAnswered()) {
    if (ticket_ != nullptr && !ticket_->IsAdmitted() && cause.reason() != v1::REASON_CANCELLED) {
      ++context_.shed;
    }
    cause.set_outcome(outcome_);
    cause.set_settled(!in_use_);
    std::exchange(answer_, {}).done(Failure(std::move(cause)));
  }
  reply_slot_.reset();
  if (cancel_upstream_ && (GoesAsStream() || (stop_model && MayCancelUpstream()))) {
    std::exchange(cancel_upstream_, nullptr)();
  }
  if (!in_use_) {
    Settle();
    return;
  }
  for (const Pin& pin : pins_) {
    pin.SetAbandoned(context_.scheduler.Now());
  }
}

void Inference::WhenSettled(Task settled, std::function<bool()> given_up) {
  // A loop that times out on a hung model asks again for each frame.
  std::erase_if(awaiting_settled_,
                [](const auto& entry) { return entry.second && entry.second(); });
  awaiting_settled_.emplace_back(std::move(settled), std::move(given_up));
}

bool Inference::MayCancelUpstream() const {
  // The fence that follows would unregister what an ensemble's steps may still read.
  const bool needs_registration =
      (model_->IsEnsemble() && context_.upstream.EnsemblesFailEarly()) ||
      std::ranges::any_of(pins_, [](const Pin& pin) { return pin.In().MustStayRegistered(); });
  // Cancelling one step would take the rest of its sequence with it.
  return turn_ == nullptr && !needs_registration;
}

void Inference::Settle() {
  Count(/*failed=*/false);
  if (session_ != nullptr) {
    session_->requests.Remove(this, request_.number());
  }
  in_use_ = false;
  ForgetCopies();
  pins_.clear();
  queue_timer_.reset();
  ticket_.reset();
  turn_.reset();
  reply_slot_.reset();
  settled_ = true;
  if (const auto listed = std::exchange(listed_, std::nullopt)) {
    context_.unsettled.erase(*listed);
  }
  charges_.clear();
  session_.reset();
  // A region that is fencing may hold this object for long.
  relay_.reset();
  const uint64_t inline_bytes = InlineBytes(request_.inputs()) + InlineBytes(response_.outputs());
  context_.scheduler.Discard(inline_bytes, std::pair(std::move(request_), std::move(response_)));
  for (auto& [waiter, given_up] : std::exchange(awaiting_settled_, {})) {
    context_.scheduler.Soon(std::move(waiter));
  }
}

}  // namespace tensorlease::daemon
