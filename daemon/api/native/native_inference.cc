// A request of tensorlease.v1: it is checked here, and its outputs are placed for its client.
#include <absl/hash/hash.h>

#include <functional>

#include "api/inference.h"
#include "api/model_checks.h"
#include "api/native/handlers.h"
#include "api/native/headers.h"
#include "api/native/read_ahead.h"
#include "api/native/spill.h"
#include "api/native/split.h"
#include "api/request_checks.h"
#include "upstream/grpc/wire.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

// Whether Triton refused a request that passed our checks, which suggests that the model changed.
bool SuggestsReload(const Error& error) {
  return !error.upstream_message().empty() && error.settled() &&
         (error.reason() == v1::REASON_TENSOR_UNKNOWN ||
          error.reason() == v1::REASON_TENSOR_MISMATCH ||
          error.reason() == v1::REASON_MODEL_DECOUPLED);
}

bool IsBytes(const v1::Tensor& tensor) {
  return tensor.datatype() == v1::DATA_TYPE_BYTES;
}

class NativeInference final : public Inference {
 public:
  NativeInference(ApiContext& context, CallPtr call, v1::InferRequest&& request, bool as_stream)
      : Inference(context, std::move(request)), call_(std::move(call)), as_stream_(as_stream) {}

  void Start() {
    const CallPtr call = call_;
    AbandonWith(*call, context_.broker.Submit(call->Who(), MakeJob(*call), shared_from_this()));
  }

 private:
  FoundModel Judge(FoundModel found) const override {
    RETURN_IF_ERROR(found);
    RETURN_IF_ERROR(CheckAgainstModel(request_, **found, as_stream_));
    return found;
  }

  void Prepare() override {
    streams_ = model_->info.decoupled();
    if (streams_ && request_.has_sequence()) {
      read_ahead_ = std::make_shared<ReadAhead>(call_, context_.read_ahead);
    }
    NormaliseRequest(request_, *model_);
    placing_.Plan(request_, *model_, context_.declarations, broker_request_->GetPins());
    Transfers reads = MeasureStringsOf(*request_.mutable_inputs());
    // If the client dies, the sequence is ended with its last shape tensors, so keep their values.
    for (v1::Tensor& input : *request_.mutable_inputs()) {
      if (request_.has_sequence() && input.has_slice() && !IsBytes(input) &&
          model_->FindInput(input.name()).value()->is_shape_tensor()) {
        reads.Add(PinOf(broker_request_->GetPins(), input.slice()),
                  std::bind_front(BringInline, std::ref(input)));
      }
    }
    reads.Run([this, self = shared_from_this()](const Result<>& read) {
      if (read && Split::IsNeeded(request_, *model_)) {
        PrepareSplit();
      } else {
        broker_request_->OnPrepared(read.map([this] { return PlanWithChannel(); }));
      }
    });
  }

  // Gives the slices of BYTES tensors their exact sizes.
  Transfers MeasureStringsOf(google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) const {
    Transfers reads;
    for (v1::Tensor& tensor : tensors) {
      if (tensor.has_slice() && IsBytes(tensor)) {
        reads.Add(PinOf(broker_request_->GetPins(), tensor.slice()),
                  [&tensor](const Backing& backing) {
                    return MeasureStrings(tensor, backing).map([&](uint64_t size) {
                      tensor.mutable_slice()->set_byte_size(size);
                    });
                  });
      }
    }
    return reads;
  }

  void PrepareSplit() {
    // A split request counts once towards the operator's cap, so send one batch at a time.
    const bool is_capped = SettingsFor(context_.config, request_.model()).max_in_flight.has_value();
    split_ = std::make_unique<Split>(request_, *model_, is_capped ? 1 : kMostBatchesAtOnce);
    Plan plan = MakePlan();
    // A split request has several replies, so it cannot be deferred.
    plan.may_defer_reply = false;
    if (plan.reply_size_is_open) {
      plan.reply_bytes = std::max(plan.reply_bytes.value_or(0), kMaxReplyBytes / 8);
    }
    if (std::ranges::none_of(request_.inputs(), IsBytes)) {
      broker_request_->OnPrepared(std::move(plan));
      return;
    }
    const Pins& pins = broker_request_->GetPins();
    const auto on_gpu = std::ranges::find_if_not(pins, &Region::OnHost, &Pin::In);
    Scheduler& workers = on_gpu != pins.end() ? on_gpu->In().Workers() : context_.loop;
    workers.Offload(
        [this, &pins, plan] {
          return split_->FindStrings(request_, pins).map([&] { return plan; });
        },
        std::bind_front(&Request::OnPrepared, broker_request_));
  }

  Plan PlanWithChannel() const {
    Plan plan = MakePlan();
    // Requests on a stream share its headers, and their errors have no code.
    if (request_.has_sequence() && (streams_ || request_.traceparent().empty())) {
      plan.channel = absl::Hash<Headers>()(CallersHeaders(request_)) | 1;
      plan.channel_is_optional = !streams_;
    }
    return plan;
  }

  Task Transmit(Submission submission, ReplySink sink) override {
    submission.headers = AllHeaders(request_);
    if (split_ == nullptr) {
      return context_.triton.Submit(submission, std::move(sink));
    }
    if (split_->Rows() == 0) {
      context_.loop.Soon(
          std::bind_front(std::move(sink.done), TritonReply{EmptyResponse(request_, *model_)}));
      return nullptr;
    }
    return SendInBatches(context_, *broker_request_, *split_, std::move(submission),
                         std::move(sink.done));
  }

  void AnswerPart(TritonReply part, Task more) override {
    if (!part.response) {
      // The error is reported when the stream ends.
      Stop();
    } else if (IsOnlyTheFinalFlag(part)) {
      more();
    } else {
      SortOutputs(request_, *model_, *part.response);
      part.response->set_id(request_.id());
      SendPart(std::move(*part.response), std::move(more));
    }
  }

  void SendPart(v1::InferResponse response, Task more) {
    v1::InferStreamResponse message;
    *message.mutable_response() = std::move(response);
    if (read_ahead_ != nullptr) {
      read_ahead_->Send(std::move(message), std::move(more));
    } else {
      call_->Send(std::move(message), std::move(more));
    }
  }

  void AfterLastPart(Task then) {
    const std::shared_ptr<ReadAhead> ahead = std::move(read_ahead_);
    ahead != nullptr ? ahead->WhenTaken(std::move(then)) : then();
  }

  void Answer() override {
    v1::InferResponse& response = *reply_.response;
    SortOutputs(request_, *model_, response);
    if (as_stream_) {
      if (!streams_) {
        SendPart(std::move(response), [] {});
      }
      AfterLastPart([call = call_] { call->EndStream(); });
      broker_request_->OnFinished({});
      return;
    }
    FinishAfter(MeasureStringsOf(*response.mutable_outputs()),
                [this] { FinishAfter(PlaceOutputs(), [this] { Spill(); }); });
  }

  void Spill() {
    v1::InferResponse& response = *reply_.response;
    response.set_output_room_wanted(placing_.RoomWanted(request_, response));
    const std::shared_ptr<Session>& session = broker_request_->GetSession();
    if (session == nullptr || broker_request_->IsAnswered()) {
      Respond();
      return;
    }
    const uint64_t limit =
        request_.has_inline_limit() ? request_.inline_limit() : kDefaultInlineLimit;
    SpillOutputs(context_.broker.Allocator(), session, limit, response, [this] { Respond(); });
  }

  void Respond() {
    const auto self = shared_from_this();
    v1::InferResponse& response = *reply_.response;
    // The caller may have given up during a copy or a spill.
    const bool is_wanted = !broker_request_->IsAnswered();
    for (const v1::LeaseInfo& lease : response.leases()) {
      broker_request_->GetSession()->FindLease(lease.id()).map([&](const auto& made) {
        is_wanted ? made->SetMadeFor(request_.number()) : made->Release();
      });
    }
    if (is_wanted) {
      call_->Respond(std::move(response));
    }
    broker_request_->OnFinished({});
  }

  void NoteError(Error& error) override {
    if (split_ != nullptr && error.reason() == v1::REASON_TENSOR_MISMATCH &&
        model_->FindOutput(error.tensor())) {
      context_.declarations.Note(*model_, error.tensor(), /*kept=*/false);
    }
    if (error.reason() == v1::REASON_OUTPUT_TOO_SMALL && model_->FindOutput(error.tensor())) {
      const v1::TensorSpec& spec = *model_->FindOutput(error.tensor()).value();
      if (error.needed_byte_size() >
          DeclaredByteSize(request_, *model_, spec).value_or(kTooLarge)) {
        context_.declarations.Note(*model_, error.tensor(), /*kept=*/false);
      }
    }
  }

  void Fail(Error error) override {
    if (!SuggestsReload(error)) {
      Task fail = [call = std::exchange(call_, nullptr), error] { call->Fail(error); };
      // A model's error follows its responses. A caller that has given up is told at once.
      error.settled() ? AfterLastPart(std::move(fail)) : fail();
      return;
    }
    // Check the request against a fresh description, to tell the client what changed.
    auto on_fetched = [this, self = shared_from_this(), call = std::exchange(call_, nullptr),
                       error](FoundModel fetched) {
      const FoundModel judged = Judge(std::move(fetched));
      call->Fail(Settled(judged ? error : judged.error(), error.outcome()));
    };
    context_.triton.FetchModel(request_.model(), request_.version(), std::move(on_fetched));
  }

  // Reset once the call has failed, because a live call counts against its connection's memory.
  CallPtr call_;
  const bool as_stream_;
  std::shared_ptr<ReadAhead> read_ahead_;
  // Null unless the request has too many rows for one batch, or no rows.
  std::unique_ptr<Split> split_;
};

// `as_stream` says that the call is InferStream.
Result<> SubmitNative(ApiContext& context, const CallPtr& call, v1::InferRequest& request,
                      bool as_stream) {
  // Setting a string allocates, even if it is empty.
  if (const auto parent = call->Header("traceparent"); parent && request.traceparent().empty()) {
    request.set_traceparent(std::string(*parent));
  }
  if (const auto state = call->Header("tracestate"); state && request.tracestate().empty()) {
    request.set_tracestate(std::string(*state));
  }
  if (Result<> checked = CheckRequest(request).and_then(
          [&] { return CheckHeaders(request, context.config.upstream); });
      !checked) {
    context.broker.NoteTurnedAway(call->Who(), request.session(), request.model(), checked.error());
    return Failure(Settled(std::move(checked.error())));
  }
  std::make_shared<NativeInference>(context, call, std::move(request), as_stream)->Start();
  return {};
}

Result<> HandleInfer(ApiContext& context, const CallPtr& call, v1::InferRequest& request) {
  return SubmitNative(context, call, request, /*as_stream=*/false);
}

Result<> HandleInferStream(ApiContext& context, const CallPtr& call,
                           v1::InferStreamRequest& request) {
  call->ExpireAfter(request.request().timeout_us());
  return SubmitNative(context, call, *request.mutable_request(), /*as_stream=*/true);
}

}  // namespace

void AddInferenceMethods(Router& router) {
  router.Add("Infer", HandleInfer);
  router.Add("InferStream", HandleInferStream);
}

}  // namespace tensorlease::daemon
