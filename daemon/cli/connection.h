#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/duration.h"
#include "base/result.h"

namespace tensorlease::daemon {

// How long a command waits for an answer that takes no real work.
inline constexpr Duration kCallTimeout = std::chrono::seconds(10);

// A brief status has no sessions, leases or events.
enum class Detail : uint8_t { kBrief, kFull };

// Blocking calls to the daemon, over gRPC. A refusal is the daemon's own Error; a daemon that
// cannot be reached, or does not answer, is DAEMON_UNAVAILABLE.
class Connection {
 public:
  // Finds the socket as FindSocket does.
  static Result<Connection> Open(const std::optional<std::string>& socket_flag);

  // Gives the token of a session that lasts as long as this connection. Call it at most once.
  Result<std::string> OpenSession(const std::string& name);

  Result<v1::GetStatusResponse> GetStatus(Detail detail, Duration timeout);
  // Has the daemon ask Triton whether it is there. The error says why it is not.
  Result<> AskTriton(Duration timeout);
  Result<v1::RevokeResponse> Revoke(const v1::RevokeRequest& request);
  Result<v1::ListModelsResponse> ListModels();
  Result<v1::DescribeModelResponse> DescribeModel(const std::string& model,
                                                  const std::string& version, Duration timeout);
  Result<v1::LeaseResponse> Lease(const v1::LeaseRequest& request);
  Result<v1::ReleaseResponse> Release(const v1::ReleaseRequest& request);
  Result<v1::WriteResponse> Write(const v1::WriteRequest& request);
  Result<v1::ReadResponse> Read(const v1::ReadRequest& request);
  Result<v1::InferResponse> Infer(const v1::InferRequest& request);

  // Hands over each response as it arrives. If `receive` fails, the request is cancelled.
  Result<> InferStream(v1::InferRequest request,
                       const std::function<Result<>(const v1::InferResponse&)>& receive);

 private:
  // Keeps gRPC's headers, which are slow to compile, out of this one.
  struct Channel;

  explicit Connection(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  std::shared_ptr<Channel> channel_;
};

}  // namespace tensorlease::daemon
