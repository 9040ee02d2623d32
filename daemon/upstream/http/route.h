// Plain inference and the registration of files over Triton's HTTP port, which answers about 100 us
// sooner than its gRPC port. The route is used only while that port is known to show our canary
// region, which proves that it belongs to the same server.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "upstream/http/client.h"
#include "upstream/submission.h"

namespace tensorlease::daemon {

class Triton;

class HttpRoute {
 public:
  explicit HttpRoute(Triton& triton);

  // Stops using the port. If `canary_registered`, keeps trying to verify it again.
  void Reset(bool canary_registered);
  bool InUse() const { return proof_->holds; }

  // For a request that has one reply.
  bool Takes(const Submission& submission) const;
  // If the request cannot be sent, it goes over gRPC instead.
  void Submit(const Submission& submission, Function<void(TritonReply)> done);
  // Sends any request. If it gets no reply, the port has to be verified again.
  void Send(std::string request, auto done) {
    client_.Send(std::move(request), [this, done = std::move(done)](HttpResult&& reply) mutable {
      if (!reply && InUse()) {
        Reset(/*canary_registered=*/true);
      }
      done(std::move(reply));
    });
  }

  void Close();
  void Report(v1::UpstreamStatus& status) const;

 private:
  // Reset replaces it, so that answers to earlier questions are ignored.
  struct Proof {
    bool holds = false;
    int failures = 0;
    std::string problem;
    Timer retry;
  };

  void Prove();
  void TryEndpoints(std::vector<Endpoint> endpoints);
  void NotProven(const std::string& cause);
  void GiveUp(const HttpReply& reply);

  Triton& triton_;
  // The port was not configured, so failing to use it is not reported as a problem.
  bool is_guessed_;
  // Empty if there is no such route.
  std::string address_;
  HttpClient client_;
  std::shared_ptr<Proof> proof_ = std::make_shared<Proof>();
  int inferring_ = 0;
};

}  // namespace tensorlease::daemon
