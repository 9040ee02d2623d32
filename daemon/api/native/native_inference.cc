#include "api/native/native_inference.h"

#include <absl/hash/hash.h>

#include <functional>

#include "api/model_checks.h"
#include "api/native/headers.h"
#include "api/native/inspection.h"
#include "api/native/read_ahead.h"
#include "api/native/spill.h"
#include "api/native/split_call.h"
#include "api/outputs.h"
#include "api/request_checks.h"
#include "upstream/grpc/wire.h"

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
  NativeInference(InferenceContext& context, Declarations& declarations, CallPtr call,
                  v1::InferRequest&& request, bool as_stream)
      : Inference(context, std::move(request)),
        declarations_(declarations),
        call_(std::move(call)),
        as_stream_(as_stream) {}

  void Start() {
    Job job = MakeJob(*call_);
    const CallPtr call = call_;
    AbandonWith(*call, context_.broker.Submit(call->Who(), std::move(job), shared_from_this()));
  }

 private:
  void Check(Done<std::shared_ptr<const Model>> done) override {
    model_ = context_.triton.KnownModel(request_.model(), request_.version());
    if (model_ != nullptr && CheckAgainstModel(request_, *model_, as_stream_)) {
      done(model_);
    } else {
      // The model may have been reloaded, so fetch its description again before refusing.
      CheckAfresh(std::move(done));
    }
  }

  void CheckAfresh(Done<std::shared_ptr<const Model>> done) {
    auto on_fetched = [this, self = shared_from_this(), done = std::move(done)](
                          const Result<std::shared_ptr<const Model>>& fetched) mutable {
      done(fetched.and_then([this](const std::shared_ptr<const Model>& model) {
        return CheckAgainstModel(request_, *model, as_stream_).map([&] { return model_ = model; });
      }));
    };
    context_.triton.FetchModel(request_.model(), request_.version(), std::move(on_fetched));
  }

  void Prepare(const Pins& pins, Done<Plan> done) override {
    streams_ = model_->info.decoupled();
    if (streams_ && request_.has_sequence()) {
      read_ahead_ = std::make_shared<ReadAhead>(call_, context_.read_ahead);
    }
    NormaliseRequest(request_, *model_);
    placing_.Plan(request_, *model_, declarations_, pins);
    // If the client dies, the sequence is ended with its last shape tensors, so keep their values.
    const auto wanted = [this](const v1::Tensor& input) {
      return IsBytes(input) || (request_.has_sequence() &&
                                model_->FindInput(input.name()).value()->is_shape_tensor());
    };
    Inspect(*request_.mutable_inputs(), wanted, pins,
            [this, &pins, done = std::move(done)](const Result<>& read) mutable {
              if (read && Split::IsNeeded(request_, *model_)) {
                PrepareSplit(pins, std::move(done));
              } else {
                done(read.map([this] { return PlanWithChannel(); }));
              }
            });
  }

  void PrepareSplit(const Pins& pins, Done<Plan> done) {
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
      done(std::move(plan));
      return;
    }
    const auto on_gpu = std::ranges::find_if_not(pins, &Region::OnHost, &Pin::In);
    Scheduler& workers = on_gpu != pins.end() ? on_gpu->In().Workers() : context_.loop;
    workers.Offload(
        [this, &pins, plan] {
          return split_->FindStrings(request_, pins).map([&] { return plan; });
        },
        std::move(done));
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
    return SendInBatches(
        context_.loop, context_.triton, *split_, std::move(submission),
        [this] { return has_failed_; }, std::move(sink.done));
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

  void Answer(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) override {
    v1::InferResponse& response = *reply_.response;
    SortOutputs(request_, *model_, response);
    if (as_stream_) {
      if (!streams_) {
        SendPart(std::move(response), [] {});
      }
      AfterLastPart([call = call_] { call->EndStream(); });
      done({});
      return;
    }
    Inspect(*response.mutable_outputs(), IsBytes, pins,
            [this, &pins, &session, done = std::move(done)](const Result<>& measured) mutable {
              measured ? Place(pins, session, std::move(done)) : done(measured);
            });
  }

  void Place(const Pins& pins, const std::shared_ptr<Session>& session, Done<> done) {
    placing_.Place(request_, *model_, declarations_, *reply_.response);
    if (Scheduler* workers = placing_.Workers(pins)) {
      context_.copies.copied_bytes += placing_.BytesToCopiedRegions(pins);
      workers->Offload([this, &pins] { return placing_.Copy(pins); },
                       [this, &session, done = std::move(done)](const Result<>& copied) mutable {
                         copied ? Spill(session, std::move(done)) : done(copied);
                       });
    } else {
      Spill(session, std::move(done));
    }
  }

  void Spill(const std::shared_ptr<Session>& session, Done<> done) {
    v1::InferResponse& response = *reply_.response;
    response.set_output_room_wanted(placing_.RoomWanted(request_, response));
    auto respond = [this, &session, done = std::move(done)]() mutable {
      Respond(session.get());
      done({});
    };
    if (session == nullptr || has_failed_) {
      respond();
      return;
    }
    const uint64_t limit =
        request_.has_inline_limit() ? request_.inline_limit() : kDefaultInlineLimit;
    SpillOutputs(context_.broker.Allocator(), session, limit, response, std::move(respond));
  }

  void Respond(const Session* session) {
    v1::InferResponse& response = *reply_.response;
    if (has_failed_) {
      // The caller gave up during a copy or a spill. Both need a session, so it is not null.
      TakeBack(*session, response.leases());
      return;
    }
    for (const v1::LeaseInfo& lease : response.leases()) {
      session->FindLease(lease.id()).map([this](const auto& made) {
        made->SetMadeFor(request_.number());
      });
    }
    call_->Respond(std::move(response));
  }

  void NoteError(Error& error) override {
    if (split_ != nullptr && error.reason() == v1::REASON_TENSOR_MISMATCH &&
        model_->FindOutput(error.tensor())) {
      declarations_.Note(*model_, error.tensor(), /*kept=*/false);
    }
    if (error.reason() == v1::REASON_OUTPUT_TOO_SMALL && model_->FindOutput(error.tensor())) {
      const v1::TensorSpec& spec = *model_->FindOutput(error.tensor()).value();
      if (error.needed_byte_size() >
          DeclaredByteSize(request_, *model_, spec).value_or(kTooLarge)) {
        declarations_.Note(*model_, error.tensor(), /*kept=*/false);
      }
    }
  }

  void AnswerError(Error error) override {
    if (!SuggestsReload(error)) {
      Task fail = [call = std::exchange(call_, nullptr), error] { call->Fail(error); };
      // A model's error follows its responses. A caller that has given up is told at once.
      error.settled() ? AfterLastPart(std::move(fail)) : fail();
      return;
    }
    // Check the request against a fresh description, to tell the client what changed.
    CheckAfresh([call = std::exchange(call_, nullptr), error](const auto& checked) {
      Error cause = checked ? error : checked.error();
      cause.set_outcome(error.outcome());
      cause.set_settled(true);
      call->Fail(std::move(cause));
    });
  }

  // Inspects the wanted tensors on a worker, and then calls `then`.
  static void Inspect(Tensors& tensors, const TensorFilter& wanted, const Pins& pins, auto then) {
    Inspection inspection(tensors, wanted, pins);
    if (inspection.IsEmpty()) {
      then(Result<>());
      return;
    }
    Scheduler& workers = inspection.Workers();
    workers.Offload(std::bind_front(&Inspection::Run, std::move(inspection)), std::move(then));
  }

  Declarations& declarations_;
  // Reset once the call has failed, because a live call counts against its connection's memory.
  CallPtr call_;
  const bool as_stream_;
  Placing placing_;
  std::shared_ptr<ReadAhead> read_ahead_;
  // Null unless the request has too many rows for one batch, or no rows.
  std::unique_ptr<Split> split_;
};

}  // namespace

void SubmitNative(InferenceContext& context, Declarations& declarations, const CallPtr& call,
                  v1::InferRequest&& request, bool as_stream) {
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
    call->TurnAway(std::move(checked.error()));
    return;
  }
  std::make_shared<NativeInference>(context, declarations, call, std::move(request), as_stream)
      ->Start();
}

}  // namespace tensorlease::daemon
