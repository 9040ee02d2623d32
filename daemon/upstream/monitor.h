// Watches whether Triton is there, and whether it is still the one that has our regions.
//
// Triton has no boot id, and its registrations live in memory only. So we register a canary: when
// that is missing, Triton has restarted or someone has unregistered everything.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "config/config.h"
#include "memory/canary.h"
#include "upstream/readiness.h"
#include "upstream/registry.h"

namespace inference {
class ServerMetadataResponse;
}  // namespace inference

namespace tensorlease::daemon {

class Monitor {
 public:
  // `on_change` runs when Triton comes, goes, or may have lost regions.
  Monitor(Scheduler& scheduler, GrpcClient& client, Registry& registry, UpstreamConfig config,
          Canary& canary, Task on_change);

  // Succeeds until the first probe fails, so that the first clients need not wait for it.
  Result<> Available() const { return outage_ ? Failure(*outage_) : Result<>(); }
  bool CanaryRegistered() const { return canary_registered_; }
  // Why Triton refused the canary; empty if it has it, or has yet to be asked.
  const std::string& SharingProblem() const { return canary_problem_; }
  // Set if the server says that it has no shared memory.
  const std::string& ExtensionProblem() const { return extension_problem_; }
  bool VersionIsAtLeast(int major, int minor) const { return release_ >= std::pair(major, minor); }

  void CheckReadiness(Duration deadline, Done<> done) {
    readiness_.Check(deadline, std::move(done));
  }

  // A call has found Triton unreachable.
  void MarkDown(const Error& cause);
  // Schedules an early probe, after an error that suggests Triton has changed.
  void ProbeSoon();

  // Stops probing, and unregisters the canary.
  void Retire(Task done);

  void Report(v1::UpstreamStatus& status) const;

 private:
  void Probe();
  void OnProbeFailed(const Error& cause);
  void CheckCanary();
  void Greet(bool has_canary);
  void NoteServer(const inference::ServerMetadataResponse* server);
  void OfferCanary(bool has_canary);
  void OnGreeted(const Result<>& canary);
  void LogProblems() const;
  void ProbeLater();
  void TakeCanaryBack();
  bool MayCopy() const { return config_.copy_fallback && other_server_.empty(); }
  // The warning for a Triton that is too old; empty for others.
  std::string TooOldWarning() const;

  Scheduler& scheduler_;
  GrpcClient& client_;
  Registry& registry_;
  UpstreamConfig config_;
  Canary& canary_;
  Task on_change_;
  Readiness readiness_;

  bool up_ = false;
  std::optional<Error> outage_;
  // The causes of this outage that were logged.
  std::set<std::string> logged_causes_;
  // Set while handshakes fail.
  std::optional<bool> speaks_http_;
  std::string version_;
  // The major and minor numbers of `version_`.
  std::pair<int, int> release_;
  // What it calls itself, if it cannot even describe models as Triton does.
  std::string other_server_;
  std::string extension_problem_;
  bool canary_registered_ = false;
  std::string canary_problem_;
  std::string header_problem_;
  // Set between probes.
  Timer next_probe_;
  bool hurried_ = false;
  bool retired_ = false;
  Task on_retired_;
};

}  // namespace tensorlease::daemon
