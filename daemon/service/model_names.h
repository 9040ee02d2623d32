// Looks for names under `models` in the configuration that are not in Triton's repository. Such a
// name is no error, since the model may be added later, but most are misspelt.
#pragma once

#include <string>
#include <vector>

#include "config/config.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

class ModelNames {
 public:
  ModelNames(Scheduler& scheduler, const Config& config, Triton& triton)
      : scheduler_(scheduler), config_(config), triton_(triton) {}

  // For when Triton or the configuration has changed. It looks again while a name is missing.
  void Check();
  const std::vector<std::string>& Warnings() const { return warnings_; }

 private:
  void Compare(const v1::ListModelsResponse& list);

  Scheduler& scheduler_;
  const Config& config_;
  Triton& triton_;
  std::vector<std::string> warnings_;
  Timer next_check_;
};

}  // namespace tensorlease::daemon
