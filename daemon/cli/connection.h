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

  Result<v1::GetStatusResponse> GetStatus(Detail detail, Duration timeout);
  // Has the daemon ask Triton whether it is ready, or else whether that one model is. The error
  // says why not, and is MODEL_UNAVAILABLE if Triton has answered.
  Result<> AskTriton(Duration timeout, const std::string& model = "",
                     const std::string& version = "");
  Result<v1::RevokeResponse> Revoke(const v1::RevokeRequest& request);
  // For these two, a timeout of zero is kCallTimeout.
  Result<v1::ListModelsResponse> ListModels(Duration timeout = {});
  Result<v1::DescribeModelResponse> DescribeModel(const std::string& model,
                                                  const std::string& version,
                                                  Duration timeout = {});
  // For these two and for Lease, a timeout of zero means no limit.
  Result<v1::LoadModelResponse> LoadModel(const std::string& model, Duration timeout);
  Result<v1::UnloadModelResponse> UnloadModel(const std::string& model, Duration timeout);

  // Call this before the methods below. The session and its leases last as long as this connection.
  Result<> OpenSession(const std::string& name);

  Result<v1::LeaseInfo> Lease(uint64_t byte_size, v1::MemoryKind kind, Duration timeout = {});
  Result<v1::ReleaseResponse> Release(uint64_t lease_id);
  // These two go through the socket, so they need no access to the daemon's /dev/shm.
  Result<> Write(uint64_t lease_id, std::string_view bytes);
  // At most one chunk.
  Result<std::string> Read(const v1::Slice& slice);

  // Hands over each response as it arrives. If `receive` fails, the request is cancelled.
  Result<> Infer(v1::InferRequest request, bool decoupled,
                 const std::function<Result<>(v1::InferResponse&)>& receive);

 private:
  // Keeps gRPC's headers, which are slow to compile, out of this one.
  struct Channel;

  explicit Connection(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  std::shared_ptr<Channel> channel_;
};

}  // namespace tensorlease::daemon
