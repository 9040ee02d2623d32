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

  // Applies what can change without a restart, or nothing if the settings are bad. Of reloads that
  // overlap, only the last counts, and runs `done`.
  void Reload(Task done);

  // What is wrong with the settings, each with its fix.
  std::vector<std::string> Warnings() const;

 private:
  void Apply(const Config& wanted);
  void Refuse(const Error& error);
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
