// Relays a request in Triton's own API. The daemon manages its memory and its sequence, and Triton
// validates the rest and supplies the error texts.
#include <absl/hash/hash.h>
#include <absl/strings/str_replace.h>

#include "api/checks.h"
#include "api/triton/staged_tensors.h"
#include "api/triton/triton_api.h"
#include "upstream/grpc/wire.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

inference::ModelStreamInferResponse TranslateBack(TritonReply reply) {
  inference::ModelStreamInferResponse message;
  if (reply.original) {
    message = std::move(*reply.original);
  } else {
    *message.mutable_infer_response() = OutlineForGrpc(*reply.response);
  }
  if (reply.response) {
    for (v1::Tensor& output : *reply.response->mutable_outputs()) {
      message.mutable_infer_response()->add_raw_output_contents(
          output.has_data() ? std::move(*output.mutable_data()) : "");
    }
  }
  return message;
}

std::string TextOf(const SequenceId& id) {
  const auto* text = std::get_if<std::string>(&id);
  return text != nullptr ? *text : std::to_string(std::get<uint64_t>(id));
}

// Picks Triton's gRPC code for an error that came without one, over HTTP or on a stream.
int TritonsCodeFor(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_MODEL_UNAVAILABLE:
      return grpc::NOT_FOUND;
    case v1::REASON_MODEL_FAILED:
    case v1::REASON_OUTPUT_TOO_SMALL:
      return grpc::INTERNAL;
    case v1::REASON_OVERLOADED:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return grpc::UNAVAILABLE;
    case v1::REASON_MODEL_DECOUPLED:
      return grpc::UNIMPLEMENTED;
    default:
      return grpc::INVALID_ARGUMENT;
  }
}

// The accelerator then sends the request itself, so it counts as cancelled and not as a failure.
Error NeedsHttp() {
  return Settled(MakeError(v1::REASON_CANCELLED,
                           "the request has HTTP headers, and the daemon would send it over gRPC"));
}

void RunCopy(Scheduler& scheduler, uint64_t bytes, auto copy, auto then) {
  if (bytes > kMostBytesCopiedOnLoop) {
    scheduler.Offload(std::move(copy), std::move(then));
  } else {
    then(copy());
  }
}

class RelayedInference final : public Inference {
 public:
  RelayedInference(ApiContext& context, RelayedRequest relayed, RelaySink sink)
      : Inference(context, std::move(relayed.native)),
        relayed_(std::move(relayed)),
        sink_(std::move(sink)) {}

  std::weak_ptr<Request> SubmitFor(const Call& call) {
    Job job = MakeJob(call);
    job.order = relayed_.channel;
    if (job.step) {
      job.step->lenient = true;
    }
    return context_.broker.Submit(call.Who(), std::move(job), shared_from_this());
  }

 private:
  FoundModel Judge(FoundModel found) const override {
    // Send the request anyway, so that the client gets Triton's own error for the missing model.
    const bool is_missing = !found && found.error().reason() == v1::REASON_MODEL_UNAVAILABLE;
    return is_missing ? std::make_shared<const Model>() : std::move(found);
  }

  Transfers Prepare() override {
    streams_ = sink_.part != nullptr && model_->info.decoupled();
    conforms_ = CheckRequest(request_) && CheckAgainstModel(request_, *model_, streams_);
    if (relayed_.has_leases && conforms_ && !streams_) {
      // If the request cannot be repeated, outputs come inline and are copied, so that an oversized
      // one cannot fail it.
      const Declarations none;
      placing_.emplace(request_, *model_, relayed_.is_repeatable ? context_.declarations : none,
                       broker_request_->GetPins());
    }
    return {};
  }

  Result<> AddToPlan(Plan& plan) override {
    plan.channel = relayed_.channel;
    if (relayed_.channel != 0 && request_.has_sequence() && !model_->stateful_models.empty()) {
      // A sequence's steps share a channel whichever stream they come on, unless headers differ.
      plan.channel = absl::Hash<Headers>()(relayed_.headers) | 1;
    }
    if (!relayed_.has_leases &&
        (relayed_.original_bytes > kLargeMessageBytes || context_.large_outputs.Has(*model_))) {
      ChooseTensorsToStage(plan);
    }
    return CheckClassifications(request_, *model_);
  }

  void ChooseTensorsToStage(Plan& plan) {
    // Steps that may overlap are not staged. If Triton lost the staging region, a step could not be
    // resent after later ones.
    const bool may_overlap_steps = relayed_.channel != 0 && request_.has_sequence();
    if (!context_.config.triton_api.stage_tensors || !conforms_ || streams_ || may_overlap_steps) {
      return;
    }
    staged_ = std::make_unique<StagedTensors>(request_, relayed_.original);
    // If a staged output is too large the request is sent again, so it must not change any state.
    // Also skip cached models, which return unrequested outputs, and ensembles on Tritons where
    // fencing is unsafe.
    if (!request_.has_sequence() && model_->stateful_models.empty() && !model_->is_cached &&
        !(model_->IsEnsemble() && context_.triton.EnsemblesFailEarly())) {
      staged_->ChooseOutputs(request_, relayed_.original, *model_, context_.large_outputs);
    }
    plan.staged_input_bytes = staged_->InputBytes();
    plan.staged_output_bytes = staged_->OutputBytes();
  }

  void Stage(const Pin& pin, Task filled) override {
    staged_->PlaceIn(pin, request_, *model_);
    RunCopy(
        context_.loop, staged_->InputBytes() + staged_->OutputBytes(),
        [this] { return staged_->CopyIn(request_); },
        [this, filled = std::move(filled)](const Result<>& copied) mutable {
          if (!copied) {
            staged_.reset();
          }
          filled();
        });
  }

  // Adds what only this API knows. `staged_bytes` are those that `request` no longer has inline.
  Submission Complete(const Submission& submission, const v1::InferRequest& request,
                      size_t staged_bytes) const {
    const bool has_headers = !relayed_.headers.empty();
    // HTTP cannot carry fields that we do not know, and merges several of the error codes that a
    // Python model can return.
    const bool needs_grpc =
        !relayed_.is_plain || !conforms_ || model_->IsEnsemble() ||
        (!relayed_.from_http && (has_headers || model_->info.platform() == "python"));
    return {
        .request = request,
        .dispatch = submission.dispatch,
        .original = &relayed_.original,
        .original_bytes = relayed_.original_bytes - std::min(relayed_.original_bytes, staged_bytes),
        .headers = relayed_.headers,
        .needs_grpc = submission.needs_grpc || needs_grpc,
        .may_leave_channel = relayed_.may_leave_channel,
        .has_http_headers = relayed_.from_http && has_headers};
  }

  Task Transmit(Submission basics, ReplySink sink) override {
    const Submission submission = Complete(basics, basics.request, 0);
    if (submission.has_http_headers && !context_.triton.http_route.Takes(submission)) {
      context_.loop.Soon(std::bind_front(std::move(sink.done), TritonReply{Failure(NeedsHttp())}));
      return nullptr;
    }
    sent_id_ = submission.dispatch.sequence_id;
    if (streams_) {
      relay::RelayResponse first;
      first.set_is_decoupled(true);
      sink_.part(std::move(first), [] {});
    }
    if (!submission.dispatch.is_staged || staged_ == nullptr) {
      return context_.triton.Submit(submission, std::move(sink));
    }
    if (staged_->OutputBytes() > 0) {
      // The sink keeps this object alive.
      sink.done = [this, submission, done = std::move(sink.done)](TritonReply reply) mutable {
        CollectOutputs(submission, std::move(reply), std::move(done));
      };
    }
    return context_.triton.Submit(Complete(basics, staged_->ToSend(), staged_->InputBytes()),
                                  std::move(sink));
  }

  void CollectOutputs(const Submission& unstaged, TritonReply reply,
                      Function<void(TritonReply)> done) {
    cancel_ = nullptr;
    reply_ = std::move(reply);
    auto conclude = [this, unstaged, done = std::move(done)](const Result<>& collected) mutable {
      if (!collected && collected.error().reason() == v1::REASON_OUTPUT_TOO_SMALL) {
        context_.large_outputs.Note(*model_, collected.error().tensor(), /*kept=*/false);
      }
      TritonReply first = std::exchange(reply_, {});
      if (collected || broker_request_->IsAnswered()) {
        done(std::move(first));
      } else {
        cancel_ = context_.triton.Submit(unstaged, {.done = std::move(done)});
      }
    };
    if (reply_.response) {
      RunCopy(
          context_.loop, staged_->OutputBytes(),
          [this] { return staged_->CopyOut(*reply_.response); }, std::move(conclude));
    } else if (const Error& error = reply_.response.error(); staged_->Caused(error)) {
      conclude(Failure(error));
    } else {
      conclude({});
    }
  }

  void AnswerPart(TritonReply part, Task more) override {
    const auto& parameters = relayed_.original.parameters();
    const auto asks = parameters.find(kAskForFinalFlag);
    if (IsOnlyTheFinalFlag(part) && (asks == parameters.end() || !asks->second.bool_param())) {
      more();
      return;
    }
    // In this API a model's error is an ordinary message on the stream.
    has_sent_error_ |= !part.response;
    relay::RelayResponse answer;
    *answer.mutable_part() = TranslateBack(std::move(part));
    sink_.part(std::move(answer), std::move(more));
  }

  void Review(Result<v1::InferResponse>& response) override {
    if (!response) {
      CorrectError(response.error());
    } else if (InlineBytes(response->outputs()) > kLargeMessageBytes && conforms_) {
      for (const v1::Tensor& output : response->outputs()) {
        if (!Requested(request_, output.name()).has_slice()) {
          context_.large_outputs.NoteInline(request_, *model_, output);
        }
      }
    }
  }

  void CorrectError(Error& error) const {
    if (!conforms_ && error.reason() == v1::REASON_UPSTREAM_REJECTED) {
      error.set_outcome(v1::OUTCOME_NOT_RUN);
    }
    if (sent_id_ && *sent_id_ != NameOf(request_.sequence())) {
      absl::StrReplaceAll({{fmt::format("sequence {} ", TextOf(*sent_id_)),
                            fmt::format("sequence {} ", TextOf(NameOf(request_.sequence())))}},
                          error.mutable_upstream_message());
    }
  }

  void Answer() override {
    std::exchange(sink_, {}).done(streams_ ? relay::RelayResponse() : TakeAnswer());
    broker_request_->Finish();
  }

  relay::RelayResponse TakeAnswer() {
    relay::RelayResponse answer;
    answer.set_went_over_http(!reply_.original);
    if (placing_) {
      const v1::InferResponse& response = *reply_.response;
      answer.set_output_room_wanted(placing_->RoomWanted(request_, response));
      for (int index = 0; index < response.outputs_size(); ++index) {
        const v1::Tensor& output = response.outputs(index);
        if (output.has_slice() && output.slice().lease_id() == request_.output_room().lease_id()) {
          (*answer.mutable_leased_outputs())[index] = output.slice();
        }
      }
    }
    inference::ModelStreamInferResponse message = TranslateBack(std::move(reply_));
    if (relayed_.channel != 0 && !relayed_.has_leases) {
      *answer.mutable_part() = std::move(message);
    } else {
      *answer.mutable_infer() = std::move(*message.mutable_infer_response());
    }
    return answer;
  }

  tl::unexpected<GrpcStatus> InTritonsWords(const Error& error) const {
    const v1::Reason reason = error.reason();
    if (reason == v1::REASON_SEQUENCE_NOT_STARTED ||
        (reason == v1::REASON_SEQUENCE_LOST && error.upstream_message().empty())) {
      return Refuse(
          grpc::INVALID_ARGUMENT,
          "inference request for sequence {} to model '{}' must specify the START flag on the "
          "first request of the sequence",
          TextOf(NameOf(request_.sequence())), request_.model());
    }
    // Triton's text for these two would reveal the daemon's name for the region, so write our own.
    if (reason == v1::REASON_LEASE_LOST || reason == v1::REASON_REGISTRATION_FAILED) {
      return Refuse(grpc::NOT_FOUND, "Unable to find shared memory region: '{}': {}",
                    NameOfLostRegion(error), error.message());
    }
    if (!error.upstream_message().empty()) {
      return Refuse(reply_.code != 0 ? reply_.code : TritonsCodeFor(reason), "{}",
                    error.upstream_message());
    }
    const v1::Slice& room = Requested(request_, error.tensor()).slice();
    if (reason == v1::REASON_OUTPUT_TOO_SMALL && relayed_.region_names.contains(room.lease_id())) {
      return Refuse(grpc::INTERNAL,
                    "shared memory size specified with the request for output '{}' ({} bytes) "
                    "should be at least {} bytes to hold the results",
                    error.tensor(), room.byte_size(), error.needed_byte_size());
    }
    return Refuse(error);
  }

  // The caller's name for the region that the error is about, or else for any of the request's.
  std::string NameOfLostRegion(const Error& error) const {
    for (const auto& [lease, name] : relayed_.region_names) {
      if (error.message().starts_with(LeaseLost(LeaseId{lease}, "").message())) {
        return name;
      }
    }
    return relayed_.region_names.empty() ? "" : relayed_.region_names.begin()->second;
  }

  void Fail(Error error) override {
    relay::RelayResponse answer;
    if (!has_sent_error_ || !error.settled() || error.upstream_message().empty()) {
      answer = AsRelayed(InTritonsWords(error));
      *answer.mutable_failure()->mutable_cause() = std::move(error);
    }
    std::exchange(sink_, {}).done(std::move(answer));
  }

  RelayedRequest relayed_;
  RelaySink sink_;
  // Whether it passes the native API's checks. If not, Triton will probably refuse it.
  bool conforms_ = true;
  bool has_sent_error_ = false;
  std::optional<SequenceId> sent_id_;
  std::unique_ptr<StagedTensors> staged_;
};

}  // namespace

std::weak_ptr<Request> SubmitRelayed(ApiContext& context, const Call& call, RelayedRequest relayed,
                                     RelaySink sink) {
  return std::make_shared<RelayedInference>(context, std::move(relayed), std::move(sink))
      ->SubmitFor(call);
}

}  // namespace tensorlease::daemon
