#include "api/triton/relayed_inference.h"

#include <absl/hash/hash.h>
#include <absl/strings/str_replace.h>

#include "api/model_checks.h"
#include "api/request_checks.h"
#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

RelayAnswer::Message TranslateBack(TritonReply reply) {
  RelayAnswer::Message message;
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

std::string AsInErrors(const SequenceId& id) {
  const auto* text = std::get_if<std::string>(&id);
  return fmt::format("sequence {} ",
                     text != nullptr ? *text : std::to_string(std::get<uint64_t>(id)));
}

Error NeedsHttp() {
  Error error = MakeError(v1::REASON_INVALID_REQUEST,
                          "the request has HTTP headers, and the daemon would send it over gRPC");
  error.set_outcome(v1::OUTCOME_NOT_RUN);
  error.set_settled(true);
  return error;
}

class RelayedInference final : public Inference {
 public:
  RelayedInference(InferenceContext& context, Translation translation, RelayAnswer answer)
      : Inference(context, std::move(translation.request)),
        asked_(std::move(translation.asked)),
        answer_(std::move(answer)),
        room_(answer_.room) {}

  std::weak_ptr<Request> Start(const Call& call, StreamOrder stream) {
    channel_ = stream.channel;
    may_leave_channel_ = stream.may_use_http;
    Job job = MakeJob(call);
    job.order = std::move(stream.order);
    if (job.step) {
      job.step->lenient = true;
    }
    return context_.broker.Submit(call.Who(), std::move(job), shared_from_this());
  }

 private:
  void Check(Done<std::shared_ptr<const Model>> done) override {
    model_ = context_.triton.KnownModel(request_.model(), request_.version());
    if (model_ != nullptr) {
      done(model_);
      return;
    }
    auto on_fetched = [this, self = shared_from_this(),
                       done = std::move(done)](Result<std::shared_ptr<const Model>> model) mutable {
      // Triton will say in its own words why there is no such model.
      if (!model && model.error().reason() == v1::REASON_MODEL_UNAVAILABLE) {
        model = std::make_shared<const Model>();
      }
      model_ = model.value_or(nullptr);
      done(std::move(model));
    };
    context_.triton.FetchModel(request_.model(), request_.version(), std::move(on_fetched));
  }

  void Prepare(const Pins& pins, Done<Plan> done) override {
    streams_ = answer_.part != nullptr && model_->info.decoupled();
    conforms_ = CheckRequest(request_) && CheckAgainstModel(request_, *model_, streams_);
    if (room_ != nullptr && conforms_ && !streams_) {
      room_->Plan(request_, asked_.original.request, *model_, pins);
    }
    Plan plan = MakePlan();
    plan.channel = channel_;
    if (channel_ != 0 && request_.has_sequence() && !model_->stateful_models.empty()) {
      // A sequence's steps share a channel whichever stream they come on, unless headers differ.
      plan.channel = absl::Hash<Headers>()(asked_.headers) | 1;
    }
    done(CheckClassifications(request_, *model_).map([&] { return std::move(plan); }));
  }

  Task Transmit(Submission submission, ReplySink sink) override {
    submission.original = &asked_.original.request;
    submission.original_bytes = asked_.original.bytes;
    submission.headers = asked_.headers;
    submission.may_leave_channel = may_leave_channel_;
    // HTTP has no room for what we do not understand, and gives the same status for several of the
    // codes that a Python model can choose.
    const bool has_headers = !asked_.headers.empty();
    submission.needs_grpc |=
        !asked_.is_plain || !conforms_ || model_->IsEnsemble() ||
        (!asked_.from_http && (has_headers || model_->info.platform() == "python"));
    if (asked_.from_http && has_headers && !context_.triton.SendsOverHttp(submission)) {
      context_.loop.Soon(std::bind_front(std::move(sink.done), TritonReply{Failure(NeedsHttp())}));
      return nullptr;
    }
    sent_id_ = submission.dispatch.sequence_id;
    if (streams_) {
      answer_.on_decoupled();
    }
    return context_.triton.Submit(submission, std::move(sink));
  }

  void AnswerPart(TritonReply part, Task more) override {
    const auto& parameters = asked_.original.request.parameters();
    const auto asks = parameters.find(kAskForFinalFlag);
    if (IsOnlyTheFinalFlag(part) && (asks == parameters.end() || !asks->second.bool_param())) {
      more();
      return;
    }
    // Here a model's error is one response among others.
    has_sent_error_ |= !part.response;
    answer_.part(TranslateBack(std::move(part)), std::move(more));
  }

  void Answer(const Pins& pins, const std::shared_ptr<Session>& /*session*/, Done<> done) override {
    auto respond = [this, done = std::move(done)](const Result<>& filled) mutable {
      if (filled && !has_failed_) {
        std::exchange(answer_, {})
            .done(streams_ ? std::nullopt : std::optional(TranslateBack(std::move(reply_))));
      }
      done(filled);
    };
    if (room_ != nullptr) {
      room_->Fill(request_, *model_, pins, *reply_.response, std::move(respond));
    } else {
      respond({});
    }
  }

  void NoteError(Error& error) override {
    if (!conforms_ && error.reason() == v1::REASON_UPSTREAM_REJECTED) {
      error.set_outcome(v1::OUTCOME_NOT_RUN);
    }
    if (sent_id_ && *sent_id_ != NameOf(asked_.sequence)) {
      absl::StrReplaceAll({{AsInErrors(*sent_id_), AsInErrors(NameOf(asked_.sequence))}},
                          error.mutable_upstream_message());
    }
  }

  void AnswerError(Error error) override {
    RelayAnswer answer = std::exchange(answer_, {});
    if (has_sent_error_ && error.settled() && !error.upstream_message().empty()) {
      answer.done(std::nullopt);
    } else {
      answer.done(
          tl::unexpected(RelayFailure{.status = InferenceStatus(error, asked_, reply_.code),
                                      .reached_model = error.outcome() != v1::OUTCOME_NOT_RUN,
                                      .cause = error}));
    }
  }

  Asked asked_;
  RelayAnswer answer_;
  // It outlasts the answer, since a worker may be filling it when the caller gives up.
  std::shared_ptr<OutputRoom> room_;
  uint64_t channel_ = 0;
  bool may_leave_channel_ = false;
  // If it fails the checks of the native API, Triton is likely to refuse it.
  bool conforms_ = true;
  bool has_sent_error_ = false;
  std::optional<SequenceId> sent_id_;
};

}  // namespace

std::weak_ptr<Request> SubmitRelayed(InferenceContext& context, const Call& call,
                                     Translation translation, RelayAnswer answer,
                                     StreamOrder stream) {
  return std::make_shared<RelayedInference>(context, std::move(translation), std::move(answer))
      ->Start(call, std::move(stream));
}

}  // namespace tensorlease::daemon
