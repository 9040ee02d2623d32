// Creates and adopts regions, and keeps the upstream's list of them the same as ours.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

class Regions {
 public:
  struct Parts {
    Scheduler& scheduler;
    Upstream& upstream;
    Journal& journal;
    Events& events;
    // The prefix of each new region's name. It is unique to this run of this daemon.
    std::string name_prefix;
    SecretSource new_secret;
    // Runs when a region has given its charges back.
    Task on_refund;
  };

  explicit Regions(Parts parts);

  // `borrowed` is null for memory that is to be allocated.
  void Open(LeaseTerms terms, Charges charges, std::unique_ptr<Backing> borrowed,
            Done<std::shared_ptr<Region>> done);
  void Adopt(const saved::Lease& lease, LeaseTerms terms, Charges charges,
             std::unique_ptr<Backing> backing);
  void SkipIdsTo(uint64_t last) { ids_.SkipTo(last); }

  // The upstream came, went, or lost regions.
  void UpstreamChanged();

  // Reports a memory error. A GPU fails as a whole, so all GPU leases are then checked.
  void NoteFault(const Error& error);

  // Fails if the GPU memory that a user wants to register belongs to the daemon or another user.
  Result<> CheckMayLend(const std::string& ipc_handle, uint32_t uid) const;

  Result<> Revoke(LeaseId id);
  void LoseGpuLeases(const std::string& cause);

  // From now on nothing is waited for.
  void Exit();

  KeptRegistrations& Kept() { return kept_; }
  const KeptRegistrations& Kept() const { return kept_; }
  void PrepareHandOver();

  // Whether the upstream has, or may have, a region that is not in service.
  bool AnyToUnregister() const;
  // Like AnyToUnregister, but only for regions that the next daemon could not clean up.
  bool AnyToUnregisterBeforeHandOver() const;
  bool Idle() const { return regions_.empty() && sweeps_ == 0; }

  size_t Count() const { return regions_.size(); }
  // Adds the leases unless `brief`, and returns the bytes that are draining in each pool.
  std::map<std::string, uint64_t> Report(const Caller& caller, bool brief,
                                         v1::GetStatusResponse& status) const;

 private:
  std::shared_ptr<Region> Add(LeaseId id, std::string file_name, LeaseTerms terms, Charges charges);
  void OnGone(const Region& region);
  void VerifyGpuLeases();
  void Audit();
  void Sweep(RegionList listed);

  KeptRegistrations kept_;
  RegionContext context_;
  std::string name_prefix_;
  Task on_refund_;
  IdCounter ids_;
  std::map<LeaseId, std::shared_ptr<Region>> regions_;
  int sweeps_ = 0;
};

}  // namespace tensorlease::daemon
