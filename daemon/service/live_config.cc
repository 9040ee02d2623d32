#include "service/live_config.h"

#include <fmt/format.h>

#include "base/log.h"
#include "config/keys.h"
#include "memory/host_limit.h"

namespace tensorlease::daemon {
namespace {

Config WithHostLimit(Config config) {
  config.limits.total.memory = config.limits.total.memory.value_or(DefaultHostLimit());
  return config;
}

// These settings can be reloaded, because the daemon reads them at each use.
void CopyReloadable(const Config& from, Config& to) {
  to.log_level = from.log_level;
  to.log_format = from.log_format;
  to.stuck_after = from.stuck_after;
  to.on_sigterm = from.on_sigterm;
  to.shutdown_timeout = from.shutdown_timeout;
  to.limits = from.limits;
  to.models = from.models;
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
          done(wanted ? Apply(*wanted) : Refuse(wanted.error()));
        }
      });
}

std::string LiveConfig::Apply(const Config& wanted) {
  const Config before = config_;
  CopyReloadable(wanted, config_);
  SetLogStyle(config_.log_level, config_.log_format);
  refusal_.clear();

  const std::vector<std::string> changed = ChangedKeys(before, config_);
  std::string outcome = "reloaded the configuration: ";
  outcome += changed.empty() ? "nothing to apply" : "applied " + Listed(changed);
  Log(Severity::kInfo, "{}", outcome);
  Review(wanted);
  return outcome;
}

std::string LiveConfig::Refuse(const Error& error) {
  refusal_ = "the reload failed, and the earlier settings stay in force: " + error.message();
  Log(Severity::kError, "{}", refusal_);
  return refusal_;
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

std::vector<std::string> LiveConfig::Warnings() const {
  std::vector<std::string> all = warnings_;
  if (!refusal_.empty()) {
    all.insert(all.begin(), refusal_);
  }
  return all;
}

}  // namespace tensorlease::daemon
