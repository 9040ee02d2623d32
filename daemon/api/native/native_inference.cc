// What tensorlease.v1 adds to the steps in api/inference.cc, in their order.
#include <absl/hash/hash.h>

#include <functional>
#include <map>

#include "api/checks.h"
#include "api/inference.h"
#include "api/native/handlers.h"
#include "api/native/read_ahead.h"
#include "api/native/split.h"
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

// Gives the slice of a BYTES tensor its exact size.
Result<> MeasureSlice(v1::Tensor& tensor, const Backing& backing) {
  ASSIGN_OR_RETURN(size, MeasureStrings(tensor, backing));
  tensor.mutable_slice()->set_byte_size(size);
  return {};
}

class NativeInference final : public Inference {
 public:
  NativeInference(ApiContext& context, CallPtr call, v1::InferRequest&& request, bool as_stream)
      : Inference(context, std::move(request)), call_(std::move(call)), as_stream_(as_stream) {}

  static Result<> HandleInfer(ApiContext& context, const CallPtr& call, v1::InferRequest& request) {
    return Serve(context, call, request, /*as_stream=*/false);
  }

  static Result<> HandleInferStream(ApiContext& context, const CallPtr& call,
                                    v1::InferStreamRequest& request) {
    call->ExpireAfter(request.request().timeout_us());
    return Serve(context, call, *request.mutable_request(), /*as_stream=*/true);
  }

 private:
  static Result<> Serve(ApiContext& context, const CallPtr& call, v1::InferRequest& request,
                        bool as_stream) {
    // Setting a string allocates, even if it is empty.
    if (const auto parent = call->Header("traceparent"); parent && request.traceparent().empty()) {
      request.set_traceparent(std::string(*parent));
    }
    if (const auto state = call->Header("tracestate"); state && request.tracestate().empty()) {
      request.set_tracestate(std::string(*state));
    }
    const Result<> checked = CheckRequest(request).and_then(
        [&] { return CheckHeaders(request, context.config.upstream); });
    if (!checked) {
      context.broker.NoteTurnedAway(call->Who(), request.session(), request.model(),
                                    checked.error());
      return Failure(Settled(checked.error()));
    }
    const auto self =
        std::make_shared<NativeInference>(context, call, std::move(request), as_stream);
    // The broker goes on with Inference::Start.
    AbandonWith(*call, context.broker.Submit(call->Who(), self->MakeJob(*call), self));
    return {};
  }

  FoundModel Judge(FoundModel found) const override {
    RETURN_IF_ERROR(found);
    RETURN_IF_ERROR(CheckAgainstModel(request_, **found, as_stream_));
    return found;
  }

  Transfers Prepare() override {
    const Pins& pins = broker_request_->GetPins();
    streams_ = model_->info.decoupled();
    if (streams_ && request_.has_sequence()) {
      read_ahead_ = std::make_shared<ReadAhead>(call_, context_.read_ahead);
    }
    NormaliseRequest(request_, *model_);
    if (!as_stream_) {
      placing_.emplace(request_, *model_, context_.declarations, pins);
    }
    Transfers reads;
    for (v1::Tensor& input : *request_.mutable_inputs()) {
      if (input.has_slice() && IsBytes(input)) {
        reads.Add(PinOf(pins, input.slice()), std::bind_front(MeasureSlice, std::ref(input)));
      } else if (input.has_slice() && request_.has_sequence() &&
                 model_->FindInput(input.name()).value()->is_shape_tensor()) {
        // If the client dies, the sequence is ended with its last shape tensors, so keep them.
        reads.Add(PinOf(pins, input.slice()), std::bind_front(BringInline, std::ref(input)));
      }
      if (IsBytes(input) && IsSplit(request_, *model_)) {
        reads.Add([this, &input, &pins] { return FindBatches(input, *model_, pins, offsets_); });
      }
    }
    return reads;
  }

  Result<> AddToPlan(Plan& plan) override {
    if (IsSplit(request_, *model_)) {
      // A split request has several replies, so it cannot be deferred.
      plan.may_defer_reply = false;
      if (plan.reply_size_is_open) {
        plan.reply_bytes = std::max(plan.reply_bytes.value_or(0), kMaxReplyBytes / 8);
      }
    }
    // Requests on a stream share its headers, and their errors have no code.
    if (request_.has_sequence() && (streams_ || request_.traceparent().empty())) {
      plan.channel = absl::Hash<Headers>()(CallersHeaders(request_)) | 1;
      plan.channel_is_optional = !streams_;
    }
    return {};
  }

  Task Transmit(Submission submission, ReplySink sink) override {
    submission.headers = AllHeaders(request_);
    if (IsSplit(request_, *model_)) {
      return SendInBatches(context_, *broker_request_, *model_, offsets_, std::move(submission),
                           std::move(sink.done));
    }
    return context_.triton.Submit(submission, std::move(sink));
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

  void Review(Result<v1::InferResponse>& response) override {
    if (response) {
      SortOutputs(request_, *model_, *response);
    } else if (BrokeDeclaration(response.error())) {
      context_.declarations.Note(*model_, response.error().tensor(), /*kept=*/false);
    }
  }

  bool BrokeDeclaration(const Error& error) const {
    const auto spec = model_->FindOutput(error.tensor());
    if (spec && error.reason() == v1::REASON_OUTPUT_TOO_SMALL) {
      return error.needed_byte_size() >
             DeclaredByteSize(request_, *model_, **spec).value_or(kTooLarge);
    }
    return spec && error.reason() == v1::REASON_TENSOR_MISMATCH && IsSplit(request_, *model_);
  }

  void Answer() override {
    v1::InferResponse& response = *reply_.response;
    if (as_stream_) {
      if (!streams_) {
        SendPart(std::move(response), [] {});
      }
      AfterLastPart([call = call_] { call->EndStream(); });
      broker_request_->Finish();
      return;
    }
    Transfers reads;
    for (v1::Tensor& output : *response.mutable_outputs()) {
      if (IsBytes(output) && Requested(request_, output.name()).has_slice()) {
        reads.Add(PinOf(broker_request_->GetPins(), output.slice()),
                  std::bind_front(MeasureSlice, std::ref(output)));
      }
    }
    After(std::move(reads), [this, &response] {
      response.set_output_room_wanted(placing_->RoomWanted(request_, response));
      Spill();
    });
  }

  // Moves the inline outputs that exceed the limit to a new lease. If no lease is available they
  // stay inline, since the model must not run twice.
  void Spill() {
    uint64_t limit = request_.has_inline_limit() ? request_.inline_limit() : kDefaultInlineLimit;
    uint64_t lease_size = 0;
    for (v1::Tensor& output : *reply_.response->mutable_outputs()) {
      if (output.data().size() <= limit) {
        limit -= output.data().size();
      } else {
        const uint64_t offset = RoundUp(lease_size, kHostAlignment);
        spilled_.emplace(offset, &output);
        lease_size = offset + output.data().size();
      }
    }
    if (spilled_.empty() || broker_request_->GetSession() == nullptr) {
      Respond();
      return;
    }
    context_.broker.AllRegions().Lease(
        {.terms = {.owner = broker_request_->GetSession(), .byte_size = lease_size}},
        [this, self = shared_from_this()](Result<std::shared_ptr<Region>> leased) {
          leased ? Fill(**leased) : Respond();
        });
  }

  void Fill(Region& lease) {
    Result<Pin> pin = lease.Hold({.size = lease.Terms().byte_size}, Access::kWrite);
    Expect(pin.has_value(), "a lease that was just granted is free");
    Transfers moves;
    for (const auto& [offset, output] : spilled_) {
      moves.Move(*output, *pin, offset);
    }
    moves.Run(context_.loop,
              [this, self = shared_from_this(), pin = std::move(*pin)](const Result<>& moved) {
                if (moved && !broker_request_->IsAnswered()) {
                  pin.In().SetMadeFor(request_.number());
                  *reply_.response->add_leases() = pin.In().Info();
                } else {
                  pin.In().Release();
                }
                Respond();
              });
  }

  void Respond() {
    if (broker_request_->MayGoOn({})) {
      call_->Respond(std::move(*reply_.response));
      broker_request_->Finish();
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
    context_.triton.catalogue.Fetch(request_.model(), request_.version(), std::move(on_fetched));
  }

  // Reset once the call has failed, because a live call counts against its connection's memory.
  CallPtr call_;
  const bool as_stream_;
  std::shared_ptr<ReadAhead> read_ahead_;
  StringOffsets offsets_;
  // The outputs that go to a new lease, by their offsets in it.
  std::map<uint64_t, v1::Tensor*> spilled_;
};

}  // namespace

void AddInferenceMethods(Router& router) {
  router.Add("Infer", NativeInference::HandleInfer);
  router.Add("InferStream", NativeInference::HandleInferStream);
}

}  // namespace tensorlease::daemon
