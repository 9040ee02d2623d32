// Calls to Triton's gRPC port, from the loop.
#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/status_code_enum.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/loop.h"
#include "config/config.h"
#include "upstream/classifier.h"
#include "upstream/grpc/message.h"

namespace tensorlease::daemon {

using Headers = std::vector<std::pair<std::string, std::string>>;

template <typename T = void>
using Reply = tl::expected<T, UpstreamFault>;

// How a gRPC call ended.
struct GrpcStatus {
  static GrpcStatus Unparsable() {
    return {.code = grpc::DATA_LOSS, .text = "its reply cannot be parsed"};
  }

  bool IsOk() const { return code == grpc::OK; }
  Reply<> ToReply() const {
    return IsOk() ? Reply<>() : tl::unexpected(UpstreamFault::FromGrpc(code, text, is_connected));
  }

  int code = grpc::OK;
  std::string text;
  // Set only for a unary inference that has failed.
  bool is_connected = false;
};

// A call that streams both ways. It begins with a Write. At most one Write and one Read may be
// under way.
class GrpcStream {
 public:
  // How far Triton may write ahead of the reader. Its next write then waits.
  static constexpr int kWindowBytes = 4096;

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

  struct Options {
    // Inference has a connection of its own, so that a large reply cannot delay a health check.
    bool inference = false;
    std::optional<Duration> deadline;
    Headers headers;
    bool with_configured_headers = true;
  };

  GrpcClient(Loop& loop, const UpstreamConfig& config);
  // No call may be open.
  ~GrpcClient();

  // Calls a method of inference.GRPCInferenceService. Returns a task that cancels the call.
  template <typename Response>
  Task Call(const char* method, const Message& request, const Options& options,
            Function<void(Reply<Response>)> done) {
    auto on_reply = [this, done = std::move(done)](const GrpcStatus& status,
                                                   GrpcMessage reply) mutable {
      const size_t size = reply.Size();
      auto parse = [status, reply = std::move(reply)]() mutable {
        Response response;
        const bool is_garbled = status.IsOk() && !reply.ParseInto(response);
        return (is_garbled ? GrpcStatus::Unparsable() : status).ToReply().map([&] {
          return std::move(response);
        });
      };
      scheduler_.OffloadIfLarge(size, std::move(parse), std::move(done));
    };
    return Exchange(method, GrpcMessage(request), options, std::move(on_reply));
  }

  // The same, with the status and the reply as they came. With `ready`, all but the first window of
  // the reply stays with Triton until `read` is called.
  Task Exchange(const char* method, const GrpcMessage& request, const Options& options,
                Function<void(const GrpcStatus&, GrpcMessage)> done,
                Function<void(Task read)> ready = nullptr);

  std::shared_ptr<GrpcStream> OpenStream(const char* method, const Options& options);

  // Makes later inference connect afresh, rather than wait out the back-off from an outage.
  void Reconnect();

  // Cancels every call, and each later one.
  void Close();
  bool Idle() const;

 private:
  struct State;
  Scheduler& scheduler_;
  std::unique_ptr<State> state_;
};

}  // namespace tensorlease::daemon
