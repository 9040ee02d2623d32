#include "service/model_names.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "config/spelling.h"

namespace tensorlease::daemon {

void ModelNames::Check() {
  if (config_.models.empty()) {
    warnings_.clear();
  } else if (triton_.Available()) {
    triton_.Models().List([this](const Result<v1::ListModelsResponse>& list) {
      if (list) {
        Compare(*list);
      }
      if (!warnings_.empty()) {
        next_check_ = scheduler_.After(std::chrono::seconds(30), [this] { Check(); });
      }
    });
  }
}

void ModelNames::Compare(const v1::ListModelsResponse& list) {
  std::vector<std::string> names;
  for (const v1::ModelEntry& model : list.models()) {
    names.push_back(model.name());
  }
  const std::vector<std::string> earlier = std::exchange(warnings_, {});
  for (const auto& [name, settings] : config_.models) {
    if (std::ranges::count(names, name) > 0) {
      continue;
    }
    const std::optional<std::string> nearest = Nearest(name, names);
    const std::string& warning = warnings_.emplace_back(fmt::format(
        "the configuration has settings for model {}, which is not in Triton's repository. {}",
        Quoted(name),
        nearest ? fmt::format("Did you mean {}?", Quoted(*nearest))
                : "`tensorlease models` lists those that are"));
    if (std::ranges::count(earlier, warning) == 0) {
      Log(Severity::kWarning, "{}", warning);
    }
  }
}

}  // namespace tensorlease::daemon
