// All regions: makes them within their pools' limits, and keeps the upstream's list the same as
// ours.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "broker/region.h"

namespace tensorlease::daemon {

class Regions {
 public:
  Regions(Scheduler& scheduler, Upstream& upstream, std::string name_prefix);

  void Open(const std::shared_ptr<Session>& owner, const Source& source, const Pool& pool,
            uint64_t byte_size, std::string fallback_reason, Done<std::shared_ptr<Region>> done);

  // The upstream came, went, or lost regions.
  void UpstreamChanged();

  // Hears of an error from memory. A GPU fails as a whole, so all GPU leases are then checked.
  void NoteFault(const Error& error);

  // From now on nothing is waited for.
  void Exit();

  // Whether the upstream has, or may have, any region of ours.
  bool AnyUpstream() const;
  bool Idle() const { return regions_.empty() && sweeps_ == 0; }
  void Report(const Caller& caller, v1::GetStatusResponse& status) const;

 private:
  struct PoolUse {
    uint64_t limit = 0;
    Account bytes;
    uint64_t refused = 0;
  };

  void OnGone(const Region& region);
  void VerifyGpuLeases();
  void Audit();
  void Sweep(RegionList listed);

  RegionContext context_;
  std::map<std::string, PoolUse> pools_;
  std::map<LeaseId, std::shared_ptr<Region>> regions_;
  uint64_t last_id_ = 0;
  int sweeps_ = 0;
};

}  // namespace tensorlease::daemon
