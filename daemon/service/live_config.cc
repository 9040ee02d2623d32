#include "service/live_config.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "config/keys.h"
#include "config/spelling.h"
#include "memory/host_memory.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

Config WithHostLimit(Config config) {
  config.limits.total.memory = config.limits.total.memory.value_or(DefaultHostLimit());
  return config;
}

std::string Listed(const std::vector<std::string>& keys) {
  constexpr size_t kMostNamed = 8;
  const auto end = keys.begin() + static_cast<ptrdiff_t>(std::min(keys.size(), kMostNamed));
  const std::string named = fmt::format("{}", fmt::join(keys.begin(), end, ", "));
  return end == keys.end() ? named : fmt::format("{} and {} more", named, keys.end() - end);
}

}  // namespace

LiveConfig::LiveConfig(Scheduler& scheduler, Config config, ConfigSource source)
    : scheduler_(scheduler), config_(WithHostLimit(std::move(config))), source_(std::move(source)) {
  Review(config_);
}

void LiveConfig::Reload(Function<void(const std::string& outcome)> done) {
  // Looking up a user's name may wait for the network.
  scheduler_.Offload(
      [source = source_] { return source().map(WithHostLimit); },
      [this, number = ++reloads_, done = std::move(done)](const Result<Config>& wanted) mutable {
        if (number == reloads_) {
          done(Apply(wanted));
        }
      });
}

std::string LiveConfig::Apply(const Result<Config>& wanted) {
  if (!wanted) {
    refusal_ =
        "the reload failed, and the earlier settings stay in force: " + wanted.error().message();
    Log(Severity::kError, "{}", refusal_);
    return refusal_;
  }
  refusal_.clear();
  const Config before = config_;
  // These settings can be reloaded, because the daemon reads them at each use.
  config_.log_level = wanted->log_level;
  config_.log_format = wanted->log_format;
  config_.stuck_after = wanted->stuck_after;
  config_.on_sigterm = wanted->on_sigterm;
  config_.shutdown_timeout = wanted->shutdown_timeout;
  config_.limits = wanted->limits;
  config_.models = wanted->models;
  SetLogStyle(config_.log_level, config_.log_format);

  const std::vector<std::string> changed = ChangedKeys(before, config_);
  std::string outcome = "reloaded the configuration: ";
  outcome += changed.empty() ? "nothing to apply" : "applied " + Listed(changed);
  Log(Severity::kInfo, "{}", outcome);
  Review(*wanted);
  return outcome;
}

void LiveConfig::Review(const Config& wanted) {
  warnings_ = HostMemoryWarnings(config_.limits.total.memory.value_or(0));
  if (const std::vector<std::string> pending = ChangedKeys(config_, wanted); !pending.empty()) {
    warnings_.push_back("restart the daemon to apply " + Listed(pending));
  }
  for (const std::string& warning : warnings_) {
    Log(Severity::kWarning, "{}", warning);
  }
}

void LiveConfig::CheckModelNames(Triton& triton) {
  if (config_.models.empty()) {
    model_warnings_.clear();
  } else if (triton.Available()) {
    triton.grpc.Call<ModelIndex>(
        "RepositoryIndex", inference::Empty(), {}, [this, &triton](const auto& list) {
          if (list) {
            CompareModelNames(*list);
          }
          if (!model_warnings_.empty()) {
            next_model_check_ = scheduler_.After(std::chrono::seconds(30),
                                                 [this, &triton] { CheckModelNames(triton); });
          }
        });
  }
}

void LiveConfig::CompareModelNames(const ModelIndex& list) {
  std::vector<std::string> names;
  for (const auto& model : list.models()) {
    names.push_back(model.name());
  }
  const std::vector<std::string> earlier = std::exchange(model_warnings_, {});
  for (const auto& [name, settings] : config_.models) {
    if (std::ranges::count(names, name) > 0) {
      continue;
    }
    const std::optional<std::string> nearest = Nearest(name, names);
    const std::string& warning = model_warnings_.emplace_back(fmt::format(
        "the configuration has settings for model {}, which is not in Triton's repository. {}",
        Quoted(name),
        nearest ? fmt::format("Did you mean {}?", Quoted(*nearest))
                : "`tensorlease models` lists those that are"));
    if (std::ranges::count(earlier, warning) == 0) {
      Log(Severity::kWarning, "{}", warning);
    }
  }
}

void LiveConfig::Report(v1::GetStatusResponse& status) const {
  if (!refusal_.empty()) {
    status.add_warnings(ValidUtf8(refusal_));
  }
  for (const auto* warnings : {&warnings_, &model_warnings_}) {
    for (const std::string& warning : *warnings) {
      status.add_warnings(ValidUtf8(warning));
    }
  }
}

}  // namespace tensorlease::daemon
