// The settings in force, how they change while the daemon runs, and what is wrong with them.
#pragma once

#include <string>
#include <vector>

#include "base/scheduler.h"
#include "config/config.h"
#include "inference/model_control.pb.h"
#include "service/serve.h"

namespace tensorlease::daemon {

class Triton;

class LiveConfig {
 public:
  LiveConfig(Scheduler& scheduler, Config config, ConfigSource source);

  // A reload changes it in place. Its `limits.total.memory` is always set.
  const Config& Get() const { return config_; }

  // Applies the settings that can change without a restart, or none if any is invalid. If reloads
  // overlap, only the last one is applied and reports its outcome to `done`.
  void Reload(Function<void(const std::string& outcome)> done);

  // Looks for names under `models` that are not in Triton's repository, and looks again while there
  // are any. Such a name is no error, since the model may be added later, but most are misspelt.
  void CheckModelNames(Triton& triton);

  // Adds what is wrong with the settings, each with its fix.
  void Report(v1::GetStatusResponse& status) const;

 private:
  using ModelIndex = inference::RepositoryIndexResponse;

  // Returns the outcome.
  std::string Apply(const Result<Config>& wanted);
  // Finds and logs the warnings.
  void Review(const Config& wanted);
  void CompareModelNames(const ModelIndex& list);

  Scheduler& scheduler_;
  Config config_;
  ConfigSource source_;
  uint64_t reloads_ = 0;
  // Why the last reload failed, if it did.
  std::string refusal_;
  std::vector<std::string> warnings_;
  std::vector<std::string> model_warnings_;
  Timer next_model_check_;
};

}  // namespace tensorlease::daemon
