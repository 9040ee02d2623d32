#include "upstream/grpc/unary.h"

#include "upstream/grpc/wire.h"

namespace tensorlease::daemon {
namespace {

TritonReply Decode(const GrpcStatus& status, GrpcMessage bytes) {
  using inference::ModelInferResponse;
  TritonReply reply = {.code = status.code};
  ModelInferResponse& message = *reply.original.emplace().mutable_infer_response();
  const bool parsed = bytes.ParseInto(message, ModelInferResponse::kRawOutputContentsFieldNumber,
                                      *message.mutable_raw_output_contents());
  reply.response = (parsed ? status : GrpcStatus::Unparsable())
                       .ToReply()
                       .map([&] { return DecodeFromGrpc(message); })
                       .map_error(ClassifyInference);
  return reply;
}

}  // namespace

Task InferOverGrpc(Scheduler& scheduler, GrpcClient& client, const Submission& submission,
                   ReplySink sink) {
  auto on_reply = [&scheduler, done = std::move(sink.done)](const GrpcStatus& status,
                                                            GrpcMessage bytes) mutable {
    const size_t size = bytes.Size();
    scheduler.OffloadIfLarge(
        size,
        [status, bytes = std::move(bytes)]() mutable { return Decode(status, std::move(bytes)); },
        std::move(done));
  };
  const auto cancel = std::make_shared<Task>([] {});
  auto send = [&client, cancel, headers = submission.headers, ready = std::move(sink.ready),
               on_reply = std::move(on_reply)](const GrpcMessage& request) mutable {
    *cancel =
        client.Exchange("ModelInfer", request, {.inference = true, .headers = std::move(headers)},
                        std::move(on_reply), std::move(ready));
  };
  scheduler.OffloadIfLarge(
      BytesToEncode(submission), [submission] { return EncodeForGrpc(submission); },
      std::move(send));
  return [cancel] { (*cancel)(); };
}

}  // namespace tensorlease::daemon
