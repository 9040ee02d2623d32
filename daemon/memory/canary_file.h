#pragma once

#include <map>
#include <memory>
#include <string>

#include "broker/canary.h"

namespace tensorlease::daemon {

class CanaryFile final : public Canary {
 public:
  CanaryFile(Memory& memory, const std::string& run_prefix);

  const std::string& RegionName() const override { return region_name_; }
  Result<RegionAddress> Address() override;
  bool IsMapped() const override { return backing_ != nullptr && backing_->IsOpenElsewhere(); }
  bool IsMappedByUpstreamReplacedSince(TimePoint time) override;

  void Remove();

 private:
  Memory& memory_;
  std::string file_name_;
  std::string region_name_;
  bool file_name_used_ = false;
  std::unique_ptr<Backing> backing_;
  // The earlier canary files, by the time when they were replaced.
  std::multimap<TimePoint, std::unique_ptr<Backing>> replaced_;
};

}  // namespace tensorlease::daemon
