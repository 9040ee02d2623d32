#include "upstream/grpc/route.h"

#include "upstream/grpc/channel.h"
#include "upstream/grpc/wire.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

Task GrpcRoute::Submit(const Submission& submission, ReplySink sink) {
  v1::Counters& counters = triton_.counters;
  if (sink.part != nullptr) {
    counters.set_stream_requests(counters.stream_requests() + 1);
    return SendOnChannel(submission, std::move(sink));
  }
  counters.set_grpc_requests(counters.grpc_requests() + 1);
  Task cancel = submission.dispatch.channel == 0 ? SendAlone(submission, std::move(sink))
                                                 : SendOnChannel(submission, std::move(sink));
  // Cancelling a plain request can crash an older Triton.
  return triton_.monitor.VersionIsAtLeast(2, 59) ? std::move(cancel) : nullptr;
}

Task GrpcRoute::SendAlone(const Submission& submission, ReplySink sink) {
  const auto cancel = std::make_shared<Task>([] {});
  auto send = [&client = triton_.grpc, cancel, headers = submission.headers,
               sink = std::move(sink)](const GrpcMessage& request) mutable {
    *cancel = client.Exchange(
        "ModelInfer", request, {.inference = true, .headers = std::move(headers)},
        client.Parsing(ParseUnaryReply, std::move(sink.done)), std::move(sink.ready));
  };
  triton_.loop.OffloadIfLarge(
      BytesToEncode(submission), [submission] { return EncodeForGrpc(submission); },
      std::move(send));
  return [cancel] { (*cancel)(); };
}

Task GrpcRoute::SendOnChannel(const Submission& submission, ReplySink sink) {
  // An idle stream would stall Triton's shutdown.
  constexpr Duration kLinger = std::chrono::milliseconds(250);
  const Dispatch& dispatch = submission.dispatch;
  const std::string& id = submission.request.id();
  const Key key = {dispatch.channel, dispatch.is_step ? dispatch.sequence_id : std::nullopt,
                   submission.request.model(), sink.part != nullptr};
  // A model may act on an id that comes twice, as TensorRT-LLM does to stop a request.
  const bool repeats_id = sink.part != nullptr && !dispatch.is_step && !id.empty() &&
                          channels_.contains(key) && channels_[key]->HasRequest(id);
  if (dispatch.channel == 0 || repeats_id) {
    const auto own = std::make_shared<Channel>(triton_, submission.headers, Duration(), [] {});
    return own->Submit(submission, std::move(sink));
  }
  std::shared_ptr<Channel>& channel = channels_[key];
  if (channel == nullptr) {
    channel = std::make_shared<Channel>(triton_, submission.headers, kLinger,
                                        [this, key] { channels_.erase(key); });
  }
  const bool starts = dispatch.is_step && dispatch.sequence_start;
  return channel->Submit(submission, std::move(sink),
                         starts ? &last_starts_[submission.request.model()] : nullptr);
}

void GrpcRoute::CloseIdle() {
  for (const auto& [key, channel] : std::map(channels_)) {
    channel->CloseIfIdle();
  }
}

}  // namespace tensorlease::daemon
