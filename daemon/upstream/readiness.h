// Tracks Triton's own readiness. By default Triton is not ready while any model that it should have
// loaded is not. This is only for operators and probes, and does not block requests to other
// models.
#pragma once

#include <string>

#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

class Readiness {
 public:
  Readiness(Scheduler& scheduler, GrpcClient& client) : scheduler_(scheduler), client_(client) {}

  // Asks Triton. Fails with MODEL_UNAVAILABLE if it says no.
  void Check(Duration deadline, Done<> done);
  bool IsStale() const { return scheduler_.Now() >= stale_at_; }
  void Forget();

  // As of the last answer. Empty if it was ready.
  const std::string& Problem() const { return problem_; }

 private:
  void Explain(Duration deadline, Done<> done);

  Scheduler& scheduler_;
  GrpcClient& client_;
  std::string problem_;
  TimePoint stale_at_ = TimePoint::min();
  TimePoint explained_at_;
};

}  // namespace tensorlease::daemon
