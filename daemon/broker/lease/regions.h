// Creates and adopts regions, and keeps the upstream's list of them the same as ours.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "broker/lease/kept_registrations.h"
#include "broker/lease/region.h"

namespace tensorlease::daemon {

class Regions {
 public:
  explicit Regions(BrokerContext& context) : context_(context) {}

  // Records a region with its owner, before it is allocated, so that the owner's death leaks
  // nothing. `adopted` is the last daemon's record of it, if any. Then call Open or Adopt on the
  // result.
  std::shared_ptr<Region> Add(LeaseTerms terms, Charges charges,
                              const saved::Lease* adopted = nullptr);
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
  bool IsExiting() const { return exiting_; }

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

  // The rest is for Region.

  // Triton handles all calls except inference on one thread, and after its restart every region
  // must be registered again. So the regions that no client is waiting for take turns, and do not
  // delay the others or health checks.
  bool AreManyRegistering() const { return registering_ >= kMostRegistering; }
  void RegisterLater(LeaseId id) { to_register_.insert(id); }
  void NoteRegistering();
  void NoteRegistered() { --registering_; }
  void RegisterWaiting();
  // The region's memory is freed, and its charges are refunded.
  void OnGone(const Region& region);

 private:
  static constexpr uint64_t kMostRegistering = 8;

  void VerifyGpuLeases();
  void Audit();
  void Sweep(RegionList listed);

  BrokerContext& context_;
  KeptRegistrations kept_{context_.scheduler, context_.journal, [this] { UpstreamChanged(); }};
  IdCounter ids_{context_.journal, "lease ids", &saved::Item::set_lease_ids_up_to};
  std::map<LeaseId, std::shared_ptr<Region>> regions_;
  std::set<LeaseId> to_register_;
  uint64_t registrations_ = 0;
  // The registrations that the upstream has not answered yet.
  uint64_t registering_ = 0;
  int sweeps_ = 0;
  bool exiting_ = false;
};

}  // namespace tensorlease::daemon
