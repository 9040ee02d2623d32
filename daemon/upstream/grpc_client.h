// Calls to Triton's gRPC port, from the loop. This is the only part of the layer that knows gRPC.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/loop.h"
#include "upstream/classifier.h"

namespace tensorlease::daemon {

using Headers = std::vector<std::pair<std::string, std::string>>;

template <typename T = void>
using Reply = tl::expected<T, UpstreamFault>;

// A call that streams both ways. At most one Read may be under way.
class GrpcStream {
 public:
  virtual ~GrpcStream() = default;

  // `done` learns whether there was another message. After the last, call Finish.
  virtual void Read(google::protobuf::MessageLite& into, Function<void(bool)> done) = 0;
  virtual void CloseWrites() = 0;
  virtual void Cancel() = 0;
  virtual void Finish(Function<void(Reply<>)> done) = 0;
};

class GrpcClient {
 public:
  using Message = google::protobuf::MessageLite;

  struct Options {
    // Inference has a connection of its own, so that a large reply cannot delay a health check.
    bool inference = false;
    std::optional<Duration> deadline;
    Headers headers;
  };

  GrpcClient(Loop& loop, const std::string& address);
  // No call may be open.
  ~GrpcClient();

  // Calls a method of inference.GRPCInferenceService. Returns a task that cancels the call.
  template <typename Response>
  Task Call(const char* method, const Message& request, const Options& options,
            Function<void(Reply<Response>)> done) {
    auto response = std::make_unique<Response>();
    Message& into = *response;
    return Start(method, request, into, options,
                 [response = std::move(response), done = std::move(done)](Reply<> status) mutable {
                   done(std::move(status).map([&] { return std::move(*response); }));
                 });
  }

  // Opens a stream and sends it one message.
  std::shared_ptr<GrpcStream> OpenStream(const char* method, const Message& request,
                                         const Headers& headers);

  // Makes later inference connect afresh, rather than wait out the back-off from an outage.
  void Reconnect();

  // Cancels every call, and each later one.
  void Close();
  bool Idle() const;

 private:
  Task Start(const char* method, const Message& request, Message& response, const Options& options,
             Function<void(Reply<>)> done);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorlease::daemon
