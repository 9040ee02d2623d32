#include "api/inference.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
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

// The broker calls this once it has charged the job to its quota, and pinned its slices.
void Inference::Start(std::shared_ptr<Request> request) {
  broker_request_ = std::move(request);
  const auto known = context_.triton.catalogue.Find(request_.model(), request_.version());
  if (known != nullptr && Judge(known)) {
    OnModel(known);
    return;
  }
  // The model may have been reloaded, so fetch its description again before refusing.
  context_.triton.catalogue.Fetch(request_.model(), request_.version(),
                                  [self = shared_from_this()](FoundModel fetched) {
                                    self->OnModel(self->Judge(std::move(fetched)));
                                  });
}

void Inference::OnModel(const FoundModel& judged) {
  if (broker_request_->TakeModel(judged)) {
    model_ = *judged;
    After(Prepare(), [this] { broker_request_->SendInTurn(MakePlan()); });
  }
}

Result<Plan> Inference::MakePlan() {
  Plan plan = {.streams = streams_, .may_defer_reply = !streams_ && !request_.has_sequence()};
  GuessReplySize(request_, *model_, plan);
  if (request_.has_sequence()) {
    plan.ending = OutlineOf(request_, *model_);
  }
  RETURN_IF_ERROR(AddToPlan(plan));
  return plan;
}

// The broker calls this once its turn has come, its reply has room, and Triton has its regions.
void Inference::Send() {
  const Pins& pins = broker_request_->GetPins();
  copy_.reset();
  copy_charge_ = {};
  if (broker_request_->GetDispatch().is_staged) {
    Stage(pins.back(), [this, self = shared_from_this()] { After({}, [this] { Submit(); }); });
  } else if (std::ranges::any_of(pins, &Region::IsCopied, &Pin::In)) {
    After(CopyInputs(), [this] { Submit(); });
  } else {
    Submit();
  }
}

void Inference::Submit() {
  const Dispatch& dispatch = broker_request_->GetDispatch();
  Submission submission = {.request = copy_ != nullptr ? *copy_ : request_, .dispatch = dispatch};
  // A cache hit returns all outputs, and HTTP would encode the unrequested ones as JSON.
  submission.needs_grpc = model_->is_cached && !request_.outputs().empty() &&
                          request_.outputs_size() < model_->info.outputs_size();
  ReplySink sink = {.done = std::bind_front(&Inference::OnReply, shared_from_this())};
  if (streams_) {
    sink.part = std::bind_front(&Inference::OnPart, shared_from_this());
  }
  if (dispatch.defers_reply) {
    submission.needs_grpc = true;
    sink.ready = std::bind_front(&Request::ReadWhenRoom, broker_request_);
  }
  cancel_ = Transmit(std::move(submission), std::move(sink));
  broker_request_->NoteSent();
}

// A decoupled model has sent one of its responses.
void Inference::OnPart(TritonReply part, Task more) {
  if (part.response && !part.response->version().empty()) {
    version_ = part.response->version();
  }
  more = broker_request_->TakePart(part.response ? InlineBytes(part.response->outputs()) : 0,
                                   std::move(more));
  if (part.response && copy_ != nullptr) {
    CopyPart(std::move(part), std::move(more));
  } else {
    AnswerPart(std::move(part), std::move(more));
  }
}

// Triton has sent its last reply, or the call broke.
void Inference::OnReply(TritonReply reply) {
  cancel_ = nullptr;
  reply_ = std::move(reply);
  has_early_reply_ = is_copying_part_;
  if (has_early_reply_) {
    return;
  }
  Result<v1::InferResponse>& response = reply_.response;
  if (copy_error_) {
    copy_error_->set_outcome(v1::OUTCOME_RAN);
    copy_error_->set_settled(response || response.error().settled());
    response = Failure(*copy_error_);
  }
  Review(response);
  const auto receipt = [this](const v1::InferResponse& replied) {
    return Receipt{.version = streams_ ? version_ : replied.version(),
                   .inline_bytes = InlineBytes(replied.outputs()),
                   .output_bytes = BytesOfZeros(replied.outputs())};
  };
  if (!broker_request_->TakeReply(response.map(receipt))) {
    return;
  }
  if (response->id() != request_.id()) {
    response->set_id(request_.id());
  }
  After(PlaceOutputs(*response), [this] { Answer(); });
}

// Gives each output its slice, if it is to have one. Those that came inline must be moved there.
Result<Transfers> Inference::PlaceOutputs(v1::InferResponse& response) {
  Transfers moves;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const v1::RequestedOutput& asked = Requested(request_, output.name());
    const uint64_t size = output.data().size();
    std::optional<v1::Slice> target;
    if (IsCopied(asked)) {
      target = asked.slice();
    } else if (asked.has_slice()) {
      RETURN_IF_ERROR(BindOutput(asked.slice(), output));
    } else if (placing_) {
      context_.declarations.NoteInline(request_, *model_, output);
      target = placing_->Place(output);
    }
    if (!target) {
      continue;
    }
    if (size > target->byte_size()) {
      return OutputTooSmall(output.name(), size, target->byte_size());
    }
    const Pin& pin = PinOf(broker_request_->GetPins(), *target);
    context_.copied_bytes += pin.In().IsCopied() ? size : 0;
    moves.Move(output, pin, target->offset());
  }
  return moves;
}

Inference::~Inference() {
  const uint64_t inline_bytes = InlineBytes(request_.inputs()) +
                                (reply_.response ? InlineBytes(reply_.response->outputs()) : 0);
  context_.loop.Discard(inline_bytes, std::pair(std::move(request_), std::move(reply_)));
}

// That was the usual way. The rest is for a caller that gives up, and for a Triton that cannot map
// a region.

void AbandonWith(Call& call, std::weak_ptr<Request> request) {
  call.OnAbandoned(
      IfAlive(std::move(request), [](Request& open, Abandonment how, const Error& cause) {
        open.Abandon(cause, /*stop_model=*/how == Abandonment::kCancelled);
      }));
}

void Inference::Stop() {
  if (cancel_) {
    std::exchange(cancel_, nullptr)();
  }
}

namespace {

Result<> CheckMayCopy(uint64_t bytes, uint64_t under_way) {
  constexpr uint64_t kMostUnderWay = uint64_t{4} << 30;
  if (bytes > kMaxUpstreamBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "Triton cannot share memory, and inputs of {} are more than it takes inline",
                FormatBytes(bytes));
  }
  if (under_way + bytes > kMostUnderWay) {
    return Fail(v1::REASON_OVERLOADED,
                "Triton cannot share memory, and the daemon is copying {} of at most {} already",
                FormatBytes(under_way), FormatBytes(kMostUnderWay));
  }
  return {};
}

}  // namespace

bool Inference::IsCopied(const auto& tensor) const {
  const auto& registered = broker_request_->GetDispatch().region_names;
  return tensor.has_slice() && !registered.contains(LeaseId{tensor.slice().lease_id()});
}

Result<Transfers> Inference::CopyInputs() {
  Transfers copies;
  // The request may have large inline tensors too, so a worker makes its copy.
  copies.Add([this] {
    copy_ = std::make_unique<v1::InferRequest>(request_);
    for (v1::RequestedOutput& output : *copy_->mutable_outputs()) {
      if (IsCopied(output)) {
        output.clear_slice();
      }
    }
    return Result<>();
  });
  uint64_t total = request_.ByteSizeLong();
  for (int index = 0; index < request_.inputs_size(); ++index) {
    const v1::Slice& slice = request_.inputs(index).slice();
    if (IsCopied(request_.inputs(index))) {
      total = Add(total, slice.byte_size());
      copies.Add(PinOf(broker_request_->GetPins(), slice), [this, index, &slice](Backing& backing) {
        context_.copied_bytes += slice.byte_size();
        return BringInline(*copy_->mutable_inputs(index), backing);
      });
    }
  }
  RETURN_IF_ERROR(CheckMayCopy(total, context_.copying.Used()));
  copy_charge_ = Charge(context_.copying, total);
  return copies;
}

void Inference::CopyPart(TritonReply part, Task more) {
  is_copying_part_ = true;
  auto held = std::make_unique<TritonReply>(std::move(part));
  Result<Transfers> moves = PlaceOutputs(*held->response);
  auto on_copied = [this, self = shared_from_this(), held = std::move(held),
                    more = std::move(more)](const Result<>& copied) mutable {
    is_copying_part_ = false;
    if (!copied) {
      copy_error_ = copied.error();
      Stop();
    } else if (!broker_request_->IsAnswered()) {
      AnswerPart(std::move(*held), std::move(more));
    }
    if (has_early_reply_) {
      OnReply(std::move(reply_));
    }
  };
  Run(std::move(moves), std::move(on_copied));
}

}  // namespace tensorlease::daemon
