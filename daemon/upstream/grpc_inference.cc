#include "upstream/grpc_inference.h"

#include <functional>

#include "upstream/grpc_wire.h"
#include "upstream/relay.h"
#include "upstream/wire.h"

namespace tensorlease::daemon {
namespace {

// Without it, a model that ends without a last response ends silently.
constexpr const char* kAskForFinalFlag = "triton_enable_empty_final_response";

GrpcClient::Options OptionsFor(const Submission& submission) {
  return {.inference = true,
          .headers = submission.relay != nullptr ? submission.relay->headers
                                                 : TraceHeaders(submission.request)};
}

bool WantsFinalFlag(const Relay* relay) {
  return relay != nullptr && relay->request.parameters().contains(kAskForFinalFlag) &&
         relay->request.parameters().at(kAskForFinalFlag).bool_param();
}

class ResponseStream : public std::enable_shared_from_this<ResponseStream> {
 public:
  ResponseStream(std::shared_ptr<GrpcStream> stream, Relay* relay, ResponseSink sink, Done<> done)
      : stream_(std::move(stream)), relay_(relay), sink_(std::move(sink)), done_(std::move(done)) {}

  void Read() {
    paused_.reset();
    stream_->Read(message_, std::bind_front(&ResponseStream::OnRead, shared_from_this()));
  }

  void Cancel() {
    cancelled_ = true;
    // Once Triton has finished, the stream is closing by itself.
    if (!verdict_) {
      stream_->Cancel();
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
  void Resume() {
    if (const auto self = paused_) {
      Read();
    }
  }

  void OnRead(bool has_message) {
    if (!has_message) {
      stream_->Finish(std::bind_front(&ResponseStream::OnFinished, shared_from_this()));
    } else if (verdict_) {
      Read();
    } else {
      OnMessage();
    }
  }

  void OnMessage() {
    const auto& parameters = message_.infer_response().parameters();
    const auto flag = parameters.find("triton_final_response");
    const bool from_backend = flag != parameters.end();
    const bool is_final = from_backend && flag->second.bool_param();
    // In Triton's own API, a model's error is one response among others.
    const bool is_error = !message_.error_message().empty();
    if (is_error && (relay_ == nullptr || !from_backend)) {
      OnError(from_backend, is_final);
      return;
    }
    if (is_final) {
      verdict_.emplace();
      stream_->CloseWrites();
    }
    v1::InferResponse response = DecodeFromGrpc(*message_.mutable_infer_response());
    const bool only_the_flag =
        is_final && !is_error && response.outputs().empty() && response.parameters().empty();
    if ((only_the_flag && !WantsFinalFlag(relay_)) || cancelled_) {
      Read();
      return;
    }
    if (relay_ != nullptr) {
      relay_->reply = message_;
    }
    paused_ = shared_from_this();
    sink_(std::move(response), WhileAlive(&ResponseStream::Resume));
  }

  void OnError(bool from_backend, bool is_final) {
    using Kind = UpstreamFault::Kind;
    Error error = ClassifyInference(
        {.kind = from_backend ? Kind::kUncoded : Kind::kRefused, .text = message_.error_message()});
    if (!from_backend) {
      error.set_outcome(v1::OUTCOME_NOT_RUN);
    }
    const bool more_may_follow = from_backend && !is_final;
    error.set_settled(!more_may_follow);
    if (more_may_follow) {
      stream_->Cancel();
    } else {
      stream_->CloseWrites();
    }
    verdict_ = Failure(std::move(error));
    Read();
  }

  void OnFinished(const GrpcStatus& status) {
    if (verdict_) {
      done_(std::move(*verdict_));
    } else if (status.IsOk()) {
      done_(Failure(ClassifyInference({.kind = UpstreamFault::Kind::kBroken,
                                       .text = "the stream ended before its last response"})));
    } else {
      // Whatever its code, a stream that breaks proves nothing about the request.
      done_(
          Failure(ClassifyInference({.kind = UpstreamFault::Kind::kBroken, .text = status.text})));
    }
  }

  std::shared_ptr<GrpcStream> stream_;
  Relay* relay_;
  ResponseSink sink_;
  Done<> done_;
  inference::ModelStreamInferResponse message_;
  // How the request ended, once Triton has said so.
  std::optional<Result<>> verdict_;
  // Keeps this alive while the reader is behind, and no Read does.
  std::shared_ptr<ResponseStream> paused_;
  bool cancelled_ = false;
};

}  // namespace

Task InferOverGrpc(GrpcClient& client, const Submission& submission, Done<v1::InferResponse> done) {
  auto reply = std::make_unique<inference::ModelInferResponse>();
  inference::ModelInferResponse& into = *reply;
  auto on_reply = [reply = std::move(reply), relay = submission.relay,
                   done = std::move(done)](const GrpcStatus& status) mutable {
    Result<v1::InferResponse> response =
        status.ToReply().map([&] { return DecodeFromGrpc(*reply); }).map_error(ClassifyInference);
    if (relay != nullptr) {
      relay->code = status.code;
      *relay->reply.emplace().mutable_infer_response() = std::move(*reply);
    }
    done(std::move(response));
  };
  return client.Exchange("ModelInfer", EncodeForGrpc(submission), into, OptionsFor(submission),
                         std::move(on_reply));
}

Task StreamOverGrpc(GrpcClient& client, const Submission& submission, ResponseSink sink,
                    Done<> done) {
  inference::ModelInferRequest request = EncodeForGrpc(submission);
  (*request.mutable_parameters())[kAskForFinalFlag].set_bool_param(true);
  std::shared_ptr<GrpcStream> stream =
      client.OpenStream("ModelStreamInfer", OptionsFor(submission));
  stream->Write(request, [](bool) {});
  const auto responses = std::make_shared<ResponseStream>(std::move(stream), submission.relay,
                                                          std::move(sink), std::move(done));
  responses->Read();
  return responses->WhileAlive(&ResponseStream::Cancel);
}

}  // namespace tensorlease::daemon
