// The settings in force, and how they change while the daemon runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/scheduler.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Reads the settings anew. It is called on a worker thread.
using ConfigSource = std::function<Result<Config>()>;

class LiveConfig {
 public:
  LiveConfig(Scheduler& scheduler, Config config, ConfigSource source);

  // A reload changes it in place. Its `limits.total.memory` is always set.
  const Config& Get() const { return config_; }

  // Applies the settings that can change without a restart, or none if any is invalid. If reloads
  // overlap, only the last one is applied and reports its outcome to `done`.
  void Reload(Function<void(const std::string& outcome)> done);

  // What is wrong with the settings, each with its fix.
  std::vector<std::string> Warnings() const;

 private:
  std::string Apply(const Config& wanted);
  std::string Refuse(const Error& error);
  // Finds and logs the warnings.
  void Review(const Config& wanted);

  Scheduler& scheduler_;
  Config config_;
  ConfigSource source_;
  uint64_t reloads_ = 0;
  std::vector<std::string> warnings_;
  // Why the last reload failed, if it did.
  std::string refusal_;
};

}  // namespace tensorlease::daemon
