#include "api/inference.h"

#include <algorithm>
#include <functional>

#include "upstream/sequence_end.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

void AddSlices(const auto& tensors, Access access, Job& job) {
  for (const auto& tensor : tensors) {
    if (tensor.has_slice()) {
      job.slices.push_back({.tensor = &tensor.name(), .slice = &tensor.slice(), .access = access});
    }
  }
}

}  // namespace

Inference::~Inference() {
  const uint64_t inline_bytes = InlineBytes(request_.inputs()) +
                                (reply_.response ? InlineBytes(reply_.response->outputs()) : 0);
  context_.loop.Discard(inline_bytes, std::pair(std::move(request_), std::move(reply_)));
}

Job Inference::MakeJob(const Call& call) const {
  Job job = {.session = request_.session(),
             .model = request_.model(),
             .version = request_.version(),
             .number = request_.number(),
             .priority = request_.priority(),
             .timeout_us = call.Timeout(),
             .queue_timeout_us = request_.queue_timeout_us(),
             .pacer = call.From().replies,
             .id = request_.id()};
  job.slices.reserve(request_.inputs_size() + request_.outputs_size());
  AddSlices(request_.inputs(), Access::kRead, job);
  AddSlices(request_.outputs(), Access::kWrite, job);
  if (request_.has_output_room()) {
    static const std::string kRoom = "output_room";
    job.slices.push_back({&kRoom, &request_.output_room(), Access::kWrite});
  }
  if (request_.has_sequence()) {
    job.step = {.sequence = request_.sequence(),
                .start = request_.sequence_start(),
                .start_if_closed = request_.sequence_start_if_closed(),
                .end = request_.sequence_end(),
                .previous = request_.previous_step()};
  }
  return job;
}

void Inference::Check(std::shared_ptr<Request> request) {
  broker_request_ = std::move(request);
  const auto known = context_.triton.KnownModel(request_.model(), request_.version());
  if (known != nullptr && Judge(known)) {
    OnFound(known);
    return;
  }
  // The model may have been reloaded, so fetch its description again before refusing.
  context_.triton.FetchModel(request_.model(), request_.version(),
                             [self = shared_from_this()](FoundModel fetched) {
                               self->OnFound(self->Judge(std::move(fetched)));
                             });
}

void Inference::OnFound(FoundModel judged) {
  model_ = judged.value_or(nullptr);
  broker_request_->OnChecked(std::move(judged));
}

Plan Inference::MakePlan() const {
  Plan plan;
  GuessReplySize(request_, *model_, plan);
  if (request_.has_sequence()) {
    plan.ending = OutlineOf(request_, *model_);
  }
  plan.streams = streams_;
  plan.may_defer_reply = !streams_ && !request_.has_sequence();
  return plan;
}

void Inference::Send() {
  const Pins& pins = broker_request_->GetPins();
  const bool is_staged = broker_request_->GetDispatch().is_staged;
  const auto copied = std::ranges::find_if(pins, &Region::IsCopied, &Pin::In);
  copying_.reset();
  if (!is_staged && copied == pins.end()) {
    Submit();
    return;
  }
  auto on_filled = [this, self = shared_from_this()](const Result<>& filled) {
    if (filled && !broker_request_->IsAnswered()) {
      Submit();
    } else {
      OnDone({Failure(Settled(filled ? Error() : filled.error()))});
    }
  };
  if (is_staged) {
    Stage(pins.back(), std::bind_front(std::move(on_filled), Result<>()));
  } else if (auto copies = copying_.emplace(context_, *broker_request_, request_).CopyIn(*copied)) {
    copies->Run(std::move(on_filled));
  } else {
    on_filled(Forward(copies));
  }
}

void Inference::Submit() {
  const Dispatch& dispatch = broker_request_->GetDispatch();
  Submission submission = {.request = copying_ ? copying_->ToSend() : request_,
                           .dispatch = dispatch};
  // A cache hit returns all outputs, and HTTP would encode the unrequested ones as JSON.
  submission.needs_grpc = model_->is_cached && !request_.outputs().empty() &&
                          request_.outputs_size() < model_->info.outputs_size();
  ReplySink sink = {.done = std::bind_front(&Inference::OnDone, shared_from_this())};
  if (streams_) {
    sink.part = std::bind_front(&Inference::OnPart, shared_from_this());
  }
  if (dispatch.defers_reply) {
    submission.needs_grpc = true;
    sink.ready = std::bind_front(&Request::OnReplyReady, broker_request_);
  }
  cancel_ = Transmit(std::move(submission), std::move(sink));
  broker_request_->OnSent();
}

void Inference::OnPart(TritonReply part, Task more) {
  if (part.response && !part.response->version().empty()) {
    version_ = part.response->version();
  }
  more = broker_request_->OnPart(part.response ? InlineBytes(part.response->outputs()) : 0,
                                 std::move(more));
  if (!part.response || !copying_) {
    AnswerPart(std::move(part), std::move(more));
    return;
  }
  is_copying_part_ = true;
  auto held = std::make_unique<TritonReply>(std::move(part));
  Transfers copies = copying_->CopyOut(*held->response);
  auto on_copied = [this, self = shared_from_this(), held = std::move(held),
                    more = std::move(more)](const Result<>& copied) mutable {
    is_copying_part_ = false;
    if (!copied) {
      copy_error_ = copied.error();
      Stop();
    } else if (!broker_request_->IsAnswered()) {
      AnswerPart(std::move(*held), std::move(more));
    }
    Report();
  };
  copies.Run(std::move(on_copied));
}

void Inference::OnDone(TritonReply reply) {
  cancel_ = nullptr;
  reply_ = std::move(reply);
  is_done_ = true;
  Report();
}

void Inference::Report() {
  if (is_copying_part_ || !std::exchange(is_done_, false)) {
    return;
  }
  Result<v1::InferResponse>& response = reply_.response;
  if (copy_error_) {
    copy_error_->set_outcome(v1::OUTCOME_RAN);
    copy_error_->set_settled(response || response.error().settled());
    response = Failure(*copy_error_);
  }
  if (!response) {
    NoteError(response.error());
    broker_request_->OnReply(Failure(response.error()));
    return;
  }
  broker_request_->OnReply(Receipt{.version = streams_ ? version_ : response->version(),
                                   .inline_bytes = InlineBytes(response->outputs()),
                                   .output_bytes = BytesOfZeros(response->outputs())});
}

void Inference::Finish() {
  if (reply_.response->id() != request_.id()) {
    reply_.response->set_id(request_.id());
  }
  FinishAfter(copying_ ? copying_->CopyOut(*reply_.response) : Transfers(), [this] {
    const Result<> bound = BindOutputs(request_, *reply_.response);
    bound && !broker_request_->IsAnswered() ? Answer() : broker_request_->OnFinished(bound);
  });
}

Transfers Inference::PlaceOutputs() {
  Transfers moves;
  for (const auto& move :
       placing_.Place(request_, *model_, context_.declarations, *reply_.response)) {
    const Pin& pin = PinOf(broker_request_->GetPins(), move.slice);
    context_.copied_bytes += pin.In().IsCopied() ? move.slice.byte_size() : 0;
    moves.Add(pin, [move](Backing& backing) {
      return backing.Write(move.slice.offset(), move.output->data()).map([&] {
        *move.output->mutable_slice() = move.slice;
      });
    });
  }
  return moves;
}

void Inference::Stop() {
  if (cancel_) {
    std::exchange(cancel_, nullptr)();
  }
}

void AbandonWith(Call& call, std::weak_ptr<Request> request) {
  call.OnAbandoned([request = std::move(request)](Abandonment how, const Error& cause) {
    if (const std::shared_ptr<Request> open = request.lock()) {
      open->Abandon(cause, /*stop_model=*/how == Abandonment::kCancelled);
    }
  });
}

}  // namespace tensorlease::daemon
