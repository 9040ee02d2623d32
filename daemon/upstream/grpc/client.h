// Calls to Triton's gRPC port, from the loop.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/status_code_enum.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/loop.h"
#include "config/config.h"
#include "upstream/classifier.h"
#include "upstream/grpc/message.h"

namespace grpc {
class Channel;
class ClientContext;
class CompletionQueue;
}  // namespace grpc

namespace tensorlease::daemon {

using Headers = std::vector<std::pair<std::string, std::string>>;

// How a gRPC call ended.
struct GrpcStatus {
  static GrpcStatus Unparsable() {
    return {.code = grpc::DATA_LOSS, .text = "its reply cannot be parsed"};
  }

  bool IsOk() const { return code == grpc::OK; }
  UpstreamFault Fault() const { return UpstreamFault::FromGrpc(code, text, is_connected); }

  int code = grpc::OK;
  std::string text;
  // Set only for a unary inference that has failed.
  bool is_connected = false;
};

// A call that streams both ways. It begins with a Write. At most one Write and one Read may be
// under way.
class GrpcStream {
 public:
  virtual ~GrpcStream() = default;

  virtual void Write(const GrpcMessage& message, Function<void(bool)> done) = 0;
  // `done` gets nothing after the last message. Then call Finish.
  virtual void Read(Function<void(std::optional<GrpcMessage>)> done) = 0;
  virtual void CloseWrites() = 0;
  virtual void Cancel() = 0;
  virtual void Finish(Function<void(GrpcStatus)> done) = 0;
};

class GrpcClient {
 public:
  using Message = google::protobuf::MessageLite;
  using OnReply = Function<void(const GrpcStatus&, GrpcMessage)>;

  struct Options {
    // Inference has a connection of its own, so that a large reply cannot delay a health check.
    bool inference = false;
    std::optional<Duration> deadline;
    Headers headers;
    bool with_configured_headers = true;
  };

  GrpcClient(Loop& loop, UpstreamConfig config);
  // No call may be open.
  ~GrpcClient();

  // Calls a method of inference.GRPCInferenceService, other than inference.
  template <typename Response>
  void Call(const std::string& method, const Message& request, std::optional<Duration> deadline,
            Done<Response> done) {
    auto parse = [](const GrpcStatus& status, GrpcMessage& bytes) -> Result<Response> {
      if (Response response; status.IsOk() && bytes.ParseInto(response)) {
        return response;
      }
      return Failure(ClassifyControl((status.IsOk() ? GrpcStatus::Unparsable() : status).Fault()));
    };
    Exchange(method, GrpcMessage(request), {.deadline = deadline}, Parsing(parse, std::move(done)));
  }

  // Gives the status and the reply as they came, and returns a task that cancels the call. With
  // `ready`, all but the first window of the reply stays with Triton until `read` is called.
  Task Exchange(const std::string& method, const GrpcMessage& request, const Options& options,
                OnReply done, Function<void(Task read)> ready = nullptr);

  // Makes a callback that gives `done` the parsed reply. A large one is parsed on a worker.
  OnReply Parsing(auto parse, auto done) {
    return
        [this, parse, done = std::move(done)](const GrpcStatus& status, GrpcMessage bytes) mutable {
          const size_t size = bytes.Size();
          auto work = [parse, status, bytes = std::move(bytes)]() mutable {
            return parse(status, bytes);
          };
          loop_.OffloadIfLarge(size, std::move(work), std::move(done));
        };
  }

  std::shared_ptr<GrpcStream> OpenStream(const std::string& method, const Options& options);

  // Makes later inference connect afresh, rather than wait out the back-off from an outage.
  void Reconnect();

  // Cancels every call, and each later one.
  void Close();
  bool IsClosed() const { return closed_; }
  bool Idle() const { return open_calls_.empty(); }

 private:
  struct OpenCall;
  class Stream;

  Loop& loop_;
  const UpstreamConfig config_;
  std::shared_ptr<grpc::Channel> control_;
  std::shared_ptr<grpc::Channel> inference_;
  // On this one Triton can send only a window ahead of the reader.
  std::shared_ptr<grpc::Channel> bounded_;
  std::set<grpc::ClientContext*> open_calls_;
  bool closed_ = false;
  std::unique_ptr<grpc::CompletionQueue> completions_;
  std::jthread relay_;
};

}  // namespace tensorlease::daemon
