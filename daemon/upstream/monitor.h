// Watches whether Triton is there, and whether it is still the one that has our regions.
//
// Triton has no boot id, and its registrations live in memory only. So we register a canary: when
// that is missing, Triton has restarted or someone has unregistered everything.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "upstream/diagnosis.h"

namespace tensorlease::daemon {

class Triton;

class Monitor {
 public:
  explicit Monitor(Triton& triton);

  // Succeeds until the first probe fails, so that the first clients need not wait for it.
  Result<> Available() const { return outage_ ? Failure(*outage_) : Result<>(); }
  bool CanaryRefused() const { return !canary_problem_.empty(); }
  bool CanaryRegistered() const { return up_ && !CanaryRefused(); }
  // Fails if the server says that it has no shared memory.
  const Result<>& CheckExtensions() const { return server_.extensions; }
  bool VersionIsAtLeast(int major, int minor) const {
    return server_.release >= std::pair(major, minor);
  }

  // Asks for Triton's own readiness, and fails with MODEL_UNAVAILABLE if it says no. By default it
  // does so while any model fails to load. That is only reported, and blocks no request.
  void CheckReadiness(Duration deadline, Done<> done);

  // A call has found Triton unreachable.
  void MarkDown(const std::string& cause);
  // Schedules an early probe, after an error that suggests Triton has changed.
  void ProbeSoon();

  // Stops probing, and unregisters the canary.
  void Retire(Task done);

  void Report(v1::UpstreamStatus& status) const;

 private:
  // The steps of a probe. Each probe ends with EndProbe.
  void Probe();
  void OnProbeFailed(const std::string& cause);
  void CheckCanary();
  void Greet(bool has_canary);
  void OfferCanary(bool has_canary);
  void OnGreeted(const Result<>& canary);
  void EndProbe();

  void ExplainReadiness(Duration deadline, Done<> done);
  bool MayCopy() const;

  Triton& triton_;
  bool up_ = false;
  std::optional<Error> outage_;
  // The causes of this outage that were logged.
  std::set<std::string> logged_causes_;
  // Set while handshakes fail.
  std::optional<bool> speaks_http_;
  ServerFacts server_;
  std::string canary_problem_;
  std::string header_problem_;
  std::string readiness_problem_;
  TimePoint readiness_stale_at_ = TimePoint::min();
  TimePoint readiness_explained_at_;
  // Set between probes.
  Timer next_probe_;
  bool hurried_ = false;
  // Set once the monitor is retired.
  Task on_retired_;
};

}  // namespace tensorlease::daemon
