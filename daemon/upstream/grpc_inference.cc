#include "upstream/grpc_inference.h"

#include <functional>

#include "upstream/grpc_wire.h"
#include "upstream/wire.h"

namespace tensorlease::daemon {
namespace {

class ResponseStream : public std::enable_shared_from_this<ResponseStream> {
 public:
  ResponseStream(std::shared_ptr<GrpcStream> stream, ResponseSink sink, Done<> done)
      : stream_(std::move(stream)), sink_(std::move(sink)), done_(std::move(done)) {}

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
    if (!message_.error_message().empty()) {
      OnError(from_backend, is_final);
      return;
    }
    if (is_final) {
      verdict_.emplace();
      stream_->CloseWrites();
    }
    v1::InferResponse response = DecodeFromGrpc(std::move(*message_.mutable_infer_response()));
    const bool only_the_flag =
        is_final && response.outputs().empty() && response.parameters().empty();
    if (only_the_flag || cancelled_) {
      Read();
      return;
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

  void OnFinished(const Reply<>& status) {
    if (verdict_) {
      done_(std::move(*verdict_));
    } else if (status) {
      done_(Failure(ClassifyInference({.kind = UpstreamFault::Kind::kBroken,
                                       .text = "the stream ended before its last response"})));
    } else {
      // Whatever its code, a stream that breaks proves nothing about the request.
      done_(Failure(
          ClassifyInference({.kind = UpstreamFault::Kind::kBroken, .text = status.error().text})));
    }
  }

  std::shared_ptr<GrpcStream> stream_;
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
  return client.Call<inference::ModelInferResponse>(
      "ModelInfer", EncodeForGrpc(submission),
      {.inference = true, .headers = TraceHeaders(submission.request)},
      [done = std::move(done)](Reply<inference::ModelInferResponse> reply) mutable {
        done(std::move(reply).map(DecodeFromGrpc).map_error(ClassifyInference));
      });
}

Task StreamOverGrpc(GrpcClient& client, const Submission& submission, ResponseSink sink,
                    Done<> done) {
  inference::ModelInferRequest request = EncodeForGrpc(submission);
  // Otherwise a model that ends without a last response ends silently.
  (*request.mutable_parameters())["triton_enable_empty_final_response"].set_bool_param(true);
  const auto responses = std::make_shared<ResponseStream>(
      client.OpenStream("ModelStreamInfer", request, TraceHeaders(submission.request)),
      std::move(sink), std::move(done));
  responses->Read();
  return responses->WhileAlive(&ResponseStream::Cancel);
}

}  // namespace tensorlease::daemon
