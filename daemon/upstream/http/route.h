// Plain inference and the registration of files over Triton's HTTP port, which answers about 100 us
// sooner than its gRPC port. The route is used only while that port is known to show our canary
// region, which proves that it belongs to the same server.
#pragma once

#include <string>
#include <vector>

#include "config/config.h"
#include "upstream/grpc/client.h"
#include "upstream/http/client.h"
#include "upstream/http/wire.h"

namespace tensorlease::daemon {

class HttpRoute {
 public:
  // Without `http_address`, it tries Triton's usual port: see discovery.h.
  HttpRoute(Loop& loop, const UpstreamConfig& config, std::string canary);

  // Stops using the port. If `canary_registered`, keeps trying to verify it again.
  void Reset(bool canary_registered);

  bool Takes(const Submission& submission) const;

  // If the request could not be sent, passes `done` to `otherwise`, which can try another route.
  void Infer(const Submission& submission, Function<void(TritonReply)> done,
             Function<void(Function<void(TritonReply)>)> otherwise);

  bool Takes(const RegionAddress& address) const;
  // Gives false if Triton certainly does not have the region, and fails if it may.
  void Register(const std::string& name, const RegionAddress& address,
                Function<void(Reply<bool>)> done);

  void Close();
  void Report(v1::UpstreamStatus& status) const;

 private:
  void Prove();
  void TryEndpoints(std::vector<Endpoint> endpoints);
  void NotProven(const std::string& cause);
  void GiveUp(const std::string& cause);
  void Doubt();

  Loop& loop_;
  std::string grpc_address_;
  // The port was not configured, so failing to use it is not reported as a problem.
  bool is_guessed_;
  // Empty if there is no such route.
  std::string address_;
  // The route is not encrypted, so it must not carry what TLS is to protect.
  bool barred_by_tls_;
  std::string canary_;
  HttpClient client_;
  bool proven_ = false;
  int inferring_ = 0;
  int registering_ = 0;
  // Counts attempts, so that the result of one from before a Reset can be ignored.
  uint64_t attempt_ = 0;
  int failures_ = 0;
  std::string problem_;
  Timer retry_;
};

}  // namespace tensorlease::daemon
