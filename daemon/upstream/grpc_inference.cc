#include "upstream/grpc_inference.h"

#include <functional>

#include "broker/tensor_size.h"
#include "upstream/grpc_wire.h"
#include "upstream/quiet_cancel.h"
#include "upstream/relay.h"
#include "upstream/wire.h"

namespace tensorlease::daemon {
namespace {

using inference::ModelInferResponse;
using inference::ModelStreamInferResponse;

GrpcClient::Options OptionsFor(const Submission& submission) {
  return {.inference = true,
          .headers = submission.relay != nullptr ? submission.relay->headers
                                                 : TraceHeaders(submission.request)};
}

void EncodeThen(Scheduler& scheduler, const Submission& submission, bool for_stream, auto then) {
  const size_t bytes = std::max<size_t>(InlineBytes(submission.request.inputs()),
                                        submission.relay != nullptr ? submission.relay->bytes : 0);
  scheduler.OffloadIfLarge(
      bytes, [submission, for_stream] { return EncodeForGrpc(submission, for_stream); },
      std::move(then));
}

bool WantsFinalFlag(const Relay* relay) {
  return relay != nullptr && relay->request.parameters().contains(kAskForFinalFlag) &&
         relay->request.parameters().at(kAskForFinalFlag).bool_param();
}

class ResponseStream : public std::enable_shared_from_this<ResponseStream> {
 public:
  ResponseStream(Scheduler& scheduler, Relay* relay, ResponseSink sink, Done<> done)
      : scheduler_(scheduler), relay_(relay), sink_(std::move(sink)), done_(std::move(done)) {}

  void Start(std::shared_ptr<GrpcStream> stream, const GrpcMessage& request) {
    stream_ = std::move(stream);
    stream_->Write(request, [](bool) {});
    if (unwanted_) {
      Stop();
    }
    Read();
  }

  // No further response is passed on, and the model is stopped unless it ends soon.
  void Stop() {
    unwanted_ = true;
    if (stream_ != nullptr && !complete_ && !stopping_) {
      stopping_.emplace(scheduler_, GrpcStream::kWindowBytes, [this] {
        stream_->Cancel();
        Resume();
      });
    }
    Resume();
  }

  Task WhileAlive(void (ResponseStream::*action)()) {
    return [weak = weak_from_this(), action] {
      if (const auto self = weak.lock()) {
        std::invoke(action, self);
      }
    };
  }

 private:
  void Read() {
    const std::shared_ptr<ResponseStream> self = shared_from_this();
    if (stopping_ && !stopping_->MayRead()) {
      paused_ = self;
    } else {
      paused_.reset();
      stream_->Read(std::bind_front(&ResponseStream::OnRead, self));
    }
  }

  void Resume() {
    if (paused_ != nullptr) {
      Read();
    }
  }

  void OnRead(std::optional<GrpcMessage> bytes) {
    if (!bytes) {
      stopping_.reset();
      stream_->Finish(std::bind_front(&ResponseStream::OnFinished, shared_from_this()));
      return;
    }
    const size_t size = bytes->Size();
    if (stopping_) {
      stopping_->NoteResponse(size);
    }
    auto parse = [bytes = std::move(*bytes)]() mutable {
      ModelStreamInferResponse message;
      if (!bytes.ParseInto(message)) {
        message.set_error_message(GrpcStatus::Unparsable().text);
        AddFinalFlag(message, false);
      }
      return message;
    };
    scheduler_.OffloadIfLarge(size, std::move(parse),
                              std::bind_front(&ResponseStream::OnMessage, shared_from_this()));
  }

  void OnMessage(ModelStreamInferResponse message) {
    const auto& parameters = message.infer_response().parameters();
    const auto flag = parameters.find(kFinalFlag);
    const bool from_backend = flag != parameters.end();
    const bool is_error = !message.error_message().empty();
    const bool is_final = from_backend ? flag->second.bool_param() : is_error;
    if (is_final && !std::exchange(complete_, true)) {
      stopping_.reset();
      stream_->CloseWrites();
    }
    // In Triton's own API, a model's error is one response among others.
    if (is_error && (relay_ == nullptr || !from_backend)) {
      NoteError(message.error_message(), from_backend);
      Stop();
    } else if (is_error && !passed_on_) {
      passed_on_ = ClassifyInference({UpstreamFault::Kind::kUncoded, message.error_message()});
    }
    v1::InferResponse response = DecodeFromGrpc(*message.mutable_infer_response());
    const bool only_the_flag =
        is_final && !is_error && response.outputs().empty() && response.parameters().empty();
    if (unwanted_ || (only_the_flag && !WantsFinalFlag(relay_))) {
      Read();
      return;
    }
    if (relay_ != nullptr) {
      relay_->reply = std::move(message);
    }
    paused_ = shared_from_this();
    sink_(std::move(response), WhileAlive(&ResponseStream::Resume));
  }

  void NoteError(const std::string& text, bool from_backend) {
    using Kind = UpstreamFault::Kind;
    if (error_) {
      return;
    }
    error_ = ClassifyInference({from_backend ? Kind::kUncoded : Kind::kRefused, text});
    if (!from_backend) {
      error_->set_outcome(v1::OUTCOME_NOT_RUN);
    }
  }

  void OnFinished(const GrpcStatus& status) {
    if (!complete_ && !error_) {
      // Whatever its code, a stream that breaks proves nothing about the request.
      error_ = ClassifyInference(
          {.kind = UpstreamFault::Kind::kBroken,
           .text = status.IsOk() ? "the stream ended before its last response" : status.text});
    } else if (error_) {
      error_->set_settled(complete_);
    } else if (passed_on_) {
      error_ = std::move(passed_on_);
      relay_->error_was_passed_on = true;
    }
    done_(error_ ? Failure(std::move(*error_)) : Result<>());
  }

  Scheduler& scheduler_;
  // Null while the request is being encoded.
  std::shared_ptr<GrpcStream> stream_;
  Relay* relay_;
  ResponseSink sink_;
  Done<> done_;
  // Triton has sent the request's last message.
  bool complete_ = false;
  // The first, which is the request's.
  std::optional<Error> error_;
  // The first that was relayed as a response. The broker must still learn of it.
  std::optional<Error> passed_on_;
  bool unwanted_ = false;
  std::optional<QuietCancel> stopping_;
  // Keeps this alive while no Read does.
  std::shared_ptr<ResponseStream> paused_;
};

void OnUnaryReply(Scheduler& scheduler, Relay* relay, Done<v1::InferResponse> done,
                  const GrpcStatus& status, GrpcMessage bytes) {
  const size_t size = bytes.Size();
  auto parse = [bytes = std::move(bytes)]() mutable {
    ModelInferResponse reply;
    const bool parsed = bytes.ParseInto(reply, ModelInferResponse::kRawOutputContentsFieldNumber,
                                        *reply.mutable_raw_output_contents());
    return std::pair(parsed, std::move(reply));
  };
  auto decode = [relay, status,
                 done = std::move(done)](std::pair<bool, ModelInferResponse> parsed) mutable {
    ModelInferResponse& reply = parsed.second;
    Result<v1::InferResponse> response = (parsed.first ? status : GrpcStatus::Unparsable())
                                             .ToReply()
                                             .map([&] { return DecodeFromGrpc(reply); })
                                             .map_error(ClassifyInference);
    if (relay != nullptr) {
      relay->code = status.code;
      *relay->reply.emplace().mutable_infer_response() = std::move(reply);
    }
    done(std::move(response));
  };
  scheduler.OffloadIfLarge(size, std::move(parse), std::move(decode));
}

}  // namespace

Task InferOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                   Done<v1::InferResponse> done) {
  const auto cancel = std::make_shared<Task>([] {});
  auto on_reply = [&scheduler, relay = submission.relay, done = std::move(done)](
                      const GrpcStatus& status, GrpcMessage bytes) mutable {
    OnUnaryReply(scheduler, relay, std::move(done), status, std::move(bytes));
  };
  EncodeThen(scheduler, submission, /*for_stream=*/false,
             [&client, cancel, options = OptionsFor(submission),
              on_reply = std::move(on_reply)](const GrpcMessage& request) mutable {
               *cancel = client.Exchange("ModelInfer", request, options, std::move(on_reply));
             });
  return [cancel] { (*cancel)(); };
}

Task StreamOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                    ResponseSink sink, Done<> done) {
  const auto responses = std::make_shared<ResponseStream>(scheduler, submission.relay,
                                                          std::move(sink), std::move(done));
  EncodeThen(scheduler, submission, /*for_stream=*/true,
             [&client, responses, options = OptionsFor(submission)](const GrpcMessage& request) {
               responses->Start(client.OpenStream("ModelStreamInfer", options), request);
             });
  return responses->WhileAlive(&ResponseStream::Stop);
}

}  // namespace tensorlease::daemon
