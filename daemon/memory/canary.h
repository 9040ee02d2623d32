// A one-page region that the daemon registers to detect when the upstream has lost its regions.
// Only the upstream maps it, so it also shows whether the upstream's process is still alive.
#pragma once

#include <unistd.h>

#include <map>
#include <memory>
#include <string>

#include "base/duration.h"
#include "base/random.h"
#include "base/region_name.h"
#include "broker/memory.h"

namespace tensorlease::daemon {

class Canary {
 public:
  Canary(Memory& memory, const std::string& run_prefix)
      : memory_(memory), first_name_(run_prefix + "canary") {}

  // What to register it as.
  const std::string& RegionName() const { return region_name_; }

  // Returns the address to register. Creates a new file unless the last one is intact and unmapped.
  Result<RegionAddress> Address() {
    if (IsMapped()) {
      const auto now = std::chrono::time_point_cast<Duration>(std::chrono::steady_clock::now());
      replaced_.emplace(now, std::move(backing_));
    }
    if (backing_ != nullptr && backing_->VerifyAddress()) {
      return backing_->Address();
    }
    // This frees a descriptor for the new file, should clients have taken all others.
    backing_.reset();
    // Use a new name each time, because another user may have taken one that was visible before.
    const std::string name =
        std::exchange(next_name_, fmt::format("{}-{:016x}", first_name_, RandomNumber()));
    ASSIGN_OR_RETURN(pool, memory_.Locate(""));
    ASSIGN_OR_RETURN(page, memory_.Allocate({pool, name, pool.granularity, geteuid()}));
    backing_ = std::move(page);
    return backing_->Address();
  }

  bool IsMapped() const { return backing_ != nullptr && backing_->IsOpenElsewhere(); }

  // Whether an upstream that was replaced after `time` is still running.
  bool IsMappedByUpstreamReplacedSince(TimePoint time) {
    std::erase_if(replaced_, [](const auto& entry) { return !entry.second->IsOpenElsewhere(); });
    return replaced_.lower_bound(time) != replaced_.end();
  }

  void Remove() {
    backing_.reset();
    replaced_.clear();
  }

 private:
  Memory& memory_;
  const std::string first_name_;
  std::string next_name_ = first_name_;
  const std::string region_name_ = WithSecret(first_name_, RandomNumber());
  std::unique_ptr<Backing> backing_;
  // The earlier canary files, by the time when they were replaced.
  std::multimap<TimePoint, std::unique_ptr<Backing>> replaced_;
};

}  // namespace tensorlease::daemon
