#include "broker/lease/regions.h"

#include <string>
#include <tuple>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

Result<std::unique_ptr<Backing>> Reopen(BrokerContext& context, const LeaseTerms& terms,
                                        const saved::Lease& lease) {
  if (lease.file().empty()) {
    return Fail(v1::REASON_LEASE_LOST, "{}", kGpuMemoryEnds);
  }
  if (!terms.is_borrowed) {
    return context.host_memory.Adopt(terms.AllocationNamed(lease.file()), lease.inode());
  }
  auto backing = context.open_clients_file(lease.borrowed_key(), terms.owner->caller.uid);
  if (!backing && backing.error().reason() == v1::REASON_LEASE_UNKNOWN) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was deleted, and the daemon has restarted",
                Quoted(WithoutSlashes(lease.borrowed_key())));
  }
  RETURN_IF_ERROR(backing);
  const RegionAddress& address = (*backing)->Address();
  if (address.inode != lease.inode() || address.byte_size < lease.byte_size()) {
    return Fail(v1::REASON_LEASE_LOST, "its file {} was replaced or truncated", address.path);
  }
  return backing;
}

// Unregisters what a predecessor left, or what we dropped while the upstream was away.
void Sweep(Regions& regions, RegionList listed) {
  for (const auto& [id, region] : regions.all) {
    listed.erase(region->Name());
  }
  std::erase_if(listed, [&](const auto& entry) { return regions.kept.Has(entry.first); });
  if (!listed.empty()) {
    Log(Severity::kInfo, "unregistering {} leftover regions from Triton", listed.size());
  }
  for (const auto& [name, kind] : listed) {
    ++regions.sweeping;
    regions.context.upstream.Unregister(name, kind, [&](const Result<>&) { --regions.sweeping; });
  }
}

}  // namespace

Region& Regions::Add(const LeaseTerms& terms, Charges charges, std::unique_ptr<Backing> backing,
                     const saved::Lease* adopted) {
  const LeaseId id{adopted != nullptr ? adopted->id() : ids.Next()};
  const std::string file_name =
      adopted != nullptr ? adopted->file() : context.name_prefix + std::to_string(Number(id));
  const auto region =
      std::make_shared<Region>(*this, id, file_name, terms, std::move(charges), std::move(backing));
  all.emplace(id, region);
  terms.owner->leases.emplace(id, region);
  return *region;
}

Result<> Regions::Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease) {
  LeaseTerms terms = {.owner = owner,
                      .pool = context.host_pool,
                      .byte_size = lease.byte_size(),
                      .fallback_reason = lease.fallback_reason(),
                      .is_borrowed = !lease.borrowed_key().empty()};
  ASSIGN_OR_RETURN(backing, Reopen(context, terms, lease));
  if (terms.is_borrowed) {
    terms.byte_size = backing->Address().byte_size;
  }
  Add(terms, Pay(context.quotas.ForLease(terms)), std::move(backing), &lease).Adopt();
  return {};
}

const Region* Regions::Find(const std::function<bool(const Region&)>& matches) const {
  for (const auto& [id, region] : all) {
    if (matches(*region)) {
      return region.get();
    }
  }
  return nullptr;
}

void Regions::RegisterWaiting() {
  while (!to_register.empty() && !AreManyRegistering()) {
    const auto next = all.find(to_register.extract(to_register.begin()).value());
    if (next != all.end()) {
      next->second->Reconcile();
    }
  }
}

void Regions::UpstreamChanged() {
  // Check only the regions registered by now, since the list may miss a later registration.
  std::map<LeaseId, std::string> expected;
  for (const auto& [id, region] : all) {
    region->UpstreamChanged();
    expected[id] = region->IsRegistered() ? region->Name() : "";
  }
  if (!context.upstream.Available()) {
    return;
  }
  ++sweeping;
  auto on_listed = [this, expected = std::move(expected),
                    asked = context.scheduler.Now()](Result<RegionList> reply) mutable {
    --sweeping;
    if (!reply && reply.error().reason() == v1::REASON_UPSTREAM_UNAVAILABLE) {
      return;
    }
    // If Triton refuses to list regions, it would refuse to register them too, so treat its list as
    // empty.
    RegionList listed = std::move(reply).value_or(RegionList());
    kept.ForgetUnlisted(listed, asked);
    for (const auto& [id, region] : all) {
      region->Listed(listed, expected[id]);
    }
    Sweep(*this, std::move(listed));
  };
  context.upstream.ListRegions(std::move(on_listed));
}

void Regions::NoteFault(const Error& error) {
  if (error.reason() == v1::REASON_LEASE_LOST || error.reason() == v1::REASON_MEMORY_UNAVAILABLE) {
    VerifyGpuLeases();
  }
}

void Regions::VerifyGpuLeases() {
  for (const auto& [id, region] : all) {
    if (!region->OnHost()) {
      std::ignore = region->Verify();
    }
  }
}

}  // namespace tensorlease::daemon
