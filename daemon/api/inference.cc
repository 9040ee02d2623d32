#include "api/inference.h"

#include <algorithm>
#include <functional>

#include "api/outputs.h"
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

Error NotRun(Error error) {
  error.set_outcome(v1::OUTCOME_NOT_RUN);
  error.set_settled(true);
  return error;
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

void Inference::Send(const Pins& pins, const Dispatch& dispatch,
                     std::shared_ptr<SendObserver> observer) {
  observer_ = std::move(observer);
  copying_.reset();
  if (!dispatch.is_staged &&
      std::ranges::none_of(pins, [](const Pin& pin) { return pin.In().IsCopied(); })) {
    Submit(dispatch);
    return;
  }
  auto on_copied = [this, self = shared_from_this(), &dispatch](const Result<>& copied) {
    if (copied && !has_failed_) {
      Submit(dispatch);
    } else {
      OnDone({Failure(NotRun(copied ? Error() : copied.error()))});
    }
  };
  if (dispatch.is_staged) {
    Stage(pins.back(), std::bind_front(std::move(on_copied), Result<>()));
    return;
  }
  if (const Result<> room = copying_.emplace(pins, context_.copies).Reserve(request_); !room) {
    on_copied(room);
    return;
  }
  copying_->Workers().Offload([this] { return copying_->CopyIn(request_); }, std::move(on_copied));
}

void Inference::Submit(const Dispatch& dispatch) {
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
    sink.ready = std::bind_front(&SendObserver::OnReplyReady, observer_);
  }
  cancel_ = Transmit(std::move(submission), std::move(sink));
  observer_->OnSent();
}

void Inference::OnPart(TritonReply part, Task more) {
  if (part.response && !part.response->version().empty()) {
    version_ = part.response->version();
  }
  more =
      observer_->OnPart(part.response ? InlineBytes(part.response->outputs()) : 0, std::move(more));
  if (!part.response || !copying_ || !copying_->HasAnOutputOf(request_)) {
    AnswerPart(std::move(part), std::move(more));
    return;
  }
  is_copying_part_ = true;
  auto held = std::make_unique<TritonReply>(std::move(part));
  auto copy = [this, &response = *held->response] { return copying_->CopyOut(request_, response); };
  auto on_copied = [this, self = shared_from_this(), held = std::move(held),
                    more = std::move(more)](const Result<>& copied) mutable {
    is_copying_part_ = false;
    if (!copied) {
      copy_error_ = copied.error();
      Stop();
    } else if (!has_failed_) {
      AnswerPart(std::move(*held), std::move(more));
    }
    Report();
  };
  copying_->Workers().Offload(std::move(copy), std::move(on_copied));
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
  const std::shared_ptr<SendObserver> observer = std::move(observer_);
  if (!response) {
    NoteError(response.error());
    observer->OnReply(Failure(response.error()));
    return;
  }
  observer->OnReply(Receipt{.version = streams_ ? version_ : response->version(),
                            .inline_bytes = InlineBytes(response->outputs()),
                            .output_bytes = BytesOfZeros(response->outputs())});
}

void Inference::Finish(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) {
  if (reply_.response->id() != request_.id()) {
    reply_.response->set_id(request_.id());
  }
  auto bind = [this, self = shared_from_this(), &pins, &session,
               done = std::move(done)](const Result<>& copied) mutable {
    const Result<> bound =
        copied.and_then([this] { return BindOutputs(request_, *reply_.response); });
    if (bound && !has_failed_) {
      Answer(pins, session, std::move(done));
    } else {
      done(bound);
    }
  };
  if (copying_) {
    copying_->Workers().Offload([this] { return copying_->CopyOut(request_, *reply_.response); },
                                std::move(bind));
  } else {
    bind({});
  }
}

void Inference::Fail(Error error) {
  has_failed_ = true;
  AnswerError(std::move(error));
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
