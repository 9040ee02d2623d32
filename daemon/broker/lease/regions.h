// The table of all regions. It keeps the upstream's list of them the same as ours.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "broker/lease/kept_registrations.h"
#include "broker/lease/region.h"

namespace tensorlease::daemon {

inline constexpr const char* kGpuMemoryEnds = "GPU memory does not survive a restart of the daemon";
// Even a short wait for room is extended to this, so that clients have time to trim their pools.
inline constexpr Duration kTimeToTrim = std::chrono::milliseconds(250);

struct Regions {
  // Allocates a region once there is room. With `borrowed` it registers that memory instead.
  void Lease(LeaseOrder order, Granted granted, std::unique_ptr<Backing> borrowed = nullptr);
  // Records a region with its owner before it is allocated, so that the owner's death leaks
  // nothing. `adopted` is the last daemon's record of it. Then call Open or Adopt on the result.
  Region& Add(const LeaseTerms& terms, Charges charges, std::unique_ptr<Backing> backing = nullptr,
              const saved::Lease* adopted = nullptr);
  // Takes over a lease of the last daemon, even beyond today's quotas. Blocks.
  Result<> Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease);

  // Null if none matches.
  const Region* Find(const std::function<bool(const Region&)>& matches) const;

  // The upstream came, went, or lost regions.
  void UpstreamChanged();

  // Reports a memory error. A GPU fails as a whole, so all GPU leases are then checked.
  void NoteFault(const Error& error);
  void VerifyGpuLeases();

  // Triton handles all calls except inference on one thread, and after its restart every region
  // must be registered again. So the regions that no client is waiting for take turns, and do not
  // delay the others or health checks.
  static constexpr uint64_t kMostRegistering = 8;
  bool AreManyRegistering() const { return registering >= kMostRegistering; }
  void RegisterWaiting();

  BrokerContext& context;
  KeptRegistrations kept{context, [this] { UpstreamChanged(); }};
  IdCounter ids{context.journal, "lease ids", &saved::Item::set_lease_ids_up_to};
  std::map<LeaseId, std::shared_ptr<Region>> all;
  std::set<LeaseId> to_register;
  uint64_t registrations = 0;
  // The registrations, and the calls that look for leftovers, that the upstream has not answered.
  uint64_t registering = 0;
  uint64_t sweeping = 0;
  // Why the upstream refused the latest GPU lease. Cleared by a success.
  std::string cuda_problem;
  bool cuda_asked_for = false;
  // Picks the spelling of a borrowed file's key.
  uint64_t spellings = context.seed;
  // From now on nothing is waited for.
  bool exiting = false;
};

}  // namespace tensorlease::daemon
