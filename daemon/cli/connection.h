#pragma once

#include <grpcpp/client_context.h>

#include <functional>
#include <memory>
#include <string>

#include "base/duration.h"
#include "base/fd.h"
#include "base/result.h"
#include "tensorlease/v1/tensorlease.grpc.pb.h"

namespace tensorlease::daemon {

using Api = v1::TensorLeaseService::Stub;

// How long a command waits for an answer that takes no real work.
inline constexpr Duration kCallTimeout = std::chrono::seconds(10);

// A brief status has no sessions, leases or events.
enum class Detail : uint8_t { kBrief, kFull };

// Connects to a socket of the daemon. gRPC could do that by itself, but would not tell why it
// failed. Fails with DAEMON_UNAVAILABLE, which is retryable unless this user lacks the permission.
Result<Fd> Dial(const std::string& path);

// Blocking calls to the daemon, over gRPC. A refusal is the daemon's own Error; a daemon that
// cannot be reached, or does not answer, is DAEMON_UNAVAILABLE.
class Connection {
 public:
  // Finds the socket as FindSocket does.
  static Result<Connection> Open(const std::string& socket_flag);

  // Fills in the request's session. If the request has a timeout, that replaces `wait`.
  template <typename Request, typename Response>
  Result<Response> Call(grpc::Status (Api::*method)(grpc::ClientContext*, const Request&,
                                                    Response*),
                        auto&& request, Duration wait = kCallTimeout) {
    grpc::ClientContext context;
    Prepare(request, context, wait);
    Response response;
    RETURN_IF_ERROR(Check((*api_.*method)(&context, request, &response), context));
    return response;
  }

  Result<v1::GetStatusResponse> GetStatus(Detail detail, Duration timeout = kCallTimeout);
  // Has the daemon ask Triton whether it is ready, or else whether that one model is. The error
  // says why not, and is MODEL_UNAVAILABLE if Triton has answered.
  Result<> AskTriton(Duration timeout, const std::string& model = "",
                     const std::string& version = "");
  // For these two, a timeout of zero is kCallTimeout.
  Result<v1::ListModelsResponse> ListModels(Duration timeout = {});
  Result<v1::DescribeModelResponse> DescribeModel(const std::string& model,
                                                  const std::string& version,
                                                  Duration timeout = {});

  // The session and its leases last as long as this connection.
  Result<> OpenSession(const std::string& name);
  // A timeout of zero means no limit.
  Result<v1::LeaseInfo> Lease(uint64_t byte_size, v1::MemoryKind kind, Duration timeout = {});
  // It goes through the socket, so it needs no access to the daemon's /dev/shm.
  Result<> Write(uint64_t lease_id, std::string_view bytes);
  // Hands over each response as it arrives. If `receive` fails, the request is cancelled.
  Result<> InferStream(v1::InferRequest request,
                       const std::function<Result<>(const v1::InferResponse&)>& receive);

 private:
  struct Session {
    ~Session() { context.TryCancel(); }

    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientReader<v1::OpenSessionResponse>> events;
  };

  void Prepare(auto& request, grpc::ClientContext& context, Duration wait) const {
    if constexpr (requires { request.set_session(token_); }) {
      request.set_session(token_);
    }
    // The daemon enforces a request's own timeout. This wait is for a daemon that has hung.
    if constexpr (requires { request.timeout_us(); }) {
      const Duration timeout = DurationFromMicros(request.timeout_us());
      wait = timeout == Duration::zero() ? timeout : timeout + kCallTimeout;
    }
    if (wait != Duration::zero()) {
      context.set_deadline(std::chrono::system_clock::now() + wait);
    }
  }

  Result<> Check(const grpc::Status& status, const grpc::ClientContext& context) const;

  std::string socket_;
  // The daemon's, if a signal had stopped it, and otherwise 0.
  pid_t stopped_pid_ = 0;
  std::unique_ptr<Api> api_;
  std::unique_ptr<Session> session_;
  std::string token_;
};

}  // namespace tensorlease::daemon
