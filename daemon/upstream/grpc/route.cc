#include "upstream/grpc/route.h"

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

Task GrpcRoute::Submit(const Submission& submission, ReplySink sink) {
  // An idle stream would stall Triton's shutdown.
  constexpr Duration kLinger = std::chrono::milliseconds(250);
  const Dispatch& dispatch = submission.dispatch;
  if (dispatch.channel == 0 && sink.part == nullptr) {
    return SendAlone(submission, std::move(sink));
  }
  const std::string& id = submission.request.id();
  const Key key = {dispatch.channel, dispatch.is_step ? dispatch.sequence_id : std::nullopt,
                   submission.request.model(), sink.part != nullptr};
  const auto known = channels_.find(key);
  // A model may act on an id that comes twice, as TensorRT-LLM does to stop a request.
  const bool repeats_id = known != channels_.end() && sink.part != nullptr && !dispatch.is_step &&
                          !id.empty() && known->second->HasRequest(id);
  if (dispatch.channel == 0 || repeats_id) {
    return Open(submission, Duration::zero(), [] {})->Submit(submission, std::move(sink));
  }
  std::shared_ptr<Channel>& channel = channels_[key];
  if (channel == nullptr) {
    channel = Open(submission, kLinger, [this, key] { channels_.erase(key); });
  }
  const bool starts = dispatch.is_step && dispatch.sequence_start;
  return channel->Submit(submission, std::move(sink),
                         starts ? &last_starts_[submission.request.model()] : nullptr);
}

std::shared_ptr<Channel> GrpcRoute::Open(const Submission& submission, Duration linger,
                                         Task on_closed) {
  return std::make_shared<Channel>(
      scheduler_, client_.OpenStream("ModelStreamInfer", {.headers = submission.headers}), linger,
      std::move(on_closed));
}

void GrpcRoute::CloseIdle() {
  for (const auto& [key, channel] : std::map(channels_)) {
    channel->CloseIfIdle();
  }
}

Task GrpcRoute::SendAlone(const Submission& submission, ReplySink sink) {
  auto on_reply = [this, done = std::move(sink.done)](const GrpcStatus& status,
                                                      GrpcMessage bytes) mutable {
    const size_t size = bytes.Size();
    scheduler_.OffloadIfLarge(
        size,
        [status, bytes = std::move(bytes)]() mutable { return Decode(status, std::move(bytes)); },
        std::move(done));
  };
  const auto cancel = std::make_shared<Task>([] {});
  auto send = [this, cancel, headers = submission.headers, ready = std::move(sink.ready),
               on_reply = std::move(on_reply)](const GrpcMessage& request) mutable {
    *cancel =
        client_.Exchange("ModelInfer", request, {.inference = true, .headers = std::move(headers)},
                         std::move(on_reply), std::move(ready));
  };
  scheduler_.OffloadIfLarge(
      BytesToEncode(submission), [submission] { return EncodeForGrpc(submission); },
      std::move(send));
  return [cancel] { (*cancel)(); };
}

}  // namespace tensorlease::daemon
