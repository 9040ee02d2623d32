#include "broker/lease/regions.h"

#include <algorithm>
#include <tuple>

#include "base/log.h"

namespace tensorlease::daemon {

namespace {

bool IsToUnregister(const std::pair<const LeaseId, std::shared_ptr<Region>>& entry) {
  const Region& region = *entry.second;
  return !region.IsInService() && !region.IsAbsent() && !region.IsKept();
}

}  // namespace

std::shared_ptr<Region> Regions::Add(LeaseTerms terms, Charges charges,
                                     const saved::Lease* adopted) {
  const LeaseId id{adopted != nullptr ? adopted->id() : ids_.Next()};
  std::string file_name =
      adopted != nullptr ? adopted->file() : context_.name_prefix + std::to_string(Number(id));
  Session& owner = *terms.owner;
  auto region = std::make_shared<Region>(context_, *this, id, std::move(file_name),
                                         std::move(terms), std::move(charges));
  regions_.emplace(id, region);
  owner.leases.emplace(id, region);
  return region;
}

void Regions::NoteRegistering() {
  ++registrations_;
  ++registering_;
}

void Regions::RegisterWaiting() {
  while (!to_register_.empty() && !AreManyRegistering()) {
    const auto next = regions_.find(to_register_.extract(to_register_.begin()).value());
    if (next != regions_.end()) {
      next->second->Reconcile();
    }
  }
}

void Regions::UpstreamChanged() {
  for (const auto& [id, region] : regions_) {
    region->UpstreamChanged();
  }
  if (context_.upstream.Available()) {
    Audit();
  }
}

void Regions::Audit() {
  // Check only the regions registered by now, since the list may miss a later registration.
  std::map<LeaseId, std::string> expected;
  for (const auto& [id, region] : regions_) {
    if (region->IsRegistered()) {
      expected.emplace(id, region->Name());
    }
  }
  ++sweeps_;
  auto on_listed = [this, expected = std::move(expected),
                    asked = context_.scheduler.Now()](Result<RegionList> reply) mutable {
    --sweeps_;
    if (!reply && reply.error().reason() == v1::REASON_UPSTREAM_UNAVAILABLE) {
      return;
    }
    // If Triton refuses to list regions, it would refuse to register them too, so treat its list as
    // empty.
    RegionList listed = std::move(reply).value_or(RegionList());
    kept_.ForgetUnlisted(listed, asked);
    for (const auto& [id, region] : regions_) {
      region->Listed(listed, expected[id]);
    }
    Sweep(std::move(listed));
  };
  context_.upstream.ListRegions(std::move(on_listed));
}

// Unregisters what a predecessor left, or what we dropped while the upstream was away.
void Regions::Sweep(RegionList listed) {
  for (const auto& [id, region] : regions_) {
    listed.erase(region->Name());
  }
  std::erase_if(listed, [this](const auto& entry) { return kept_.Has(entry.first); });
  if (!listed.empty()) {
    Log(Severity::kInfo, "unregistering {} leftover regions from Triton", listed.size());
  }
  for (const auto& [name, kind] : listed) {
    ++sweeps_;
    context_.upstream.Unregister(name, kind, [this](const Result<>&) { --sweeps_; });
  }
}

void Regions::OnGone(const Region& region) {
  regions_.erase(region.Id());
  context_.waiting_room.Review();
  // Freeing may be the first call to meet a GPU's failure.
  if (!region.OnHost()) {
    VerifyGpuLeases();
  }
}

void Regions::NoteFault(const Error& error) {
  if (error.reason() == v1::REASON_LEASE_LOST || error.reason() == v1::REASON_MEMORY_UNAVAILABLE) {
    VerifyGpuLeases();
  }
}

void Regions::VerifyGpuLeases() {
  for (const auto& [id, region] : regions_) {
    if (!region->OnHost()) {
      std::ignore = region->Verify();
    }
  }
}

Result<> Regions::CheckMayLend(const std::string& ipc_handle, uint32_t uid) const {
  for (const auto& [id, region] : regions_) {
    if (region->HasHandle(ipc_handle) &&
        (region->Borrowed() == nullptr || region->Owner().caller.uid != uid)) {
      return Fail(v1::REASON_PERMISSION_DENIED,
                  "the CUDA handle cannot be registered: its memory is a lease, or another user's");
    }
  }
  return {};
}

Result<> Regions::Revoke(LeaseId id) {
  const auto region = regions_.find(id);
  if (region == regions_.end() || !region->second->IsLeased()) {
    return Fail(v1::REASON_LEASE_UNKNOWN, "no session holds a lease {}", Number(id));
  }
  region->second->Revoke("an administrator revoked it");
  return {};
}

void Regions::LoseGpuLeases(const std::string& cause) {
  for (const auto& [id, region] : regions_) {
    if (!region->OnHost() && region->IsLeased()) {
      region->Lose(cause);
    }
  }
}

void Regions::Exit() {
  exiting_ = true;
  for (const auto& [id, region] : regions_) {
    region->Release();
  }
}

void Regions::PrepareHandOver() {
  for (const auto& [id, region] : regions_) {
    region->PrepareHandOver();
  }
}

bool Regions::AnyToUnregister() const {
  return sweeps_ > 0 || registering_ > 0 || std::ranges::any_of(regions_, IsToUnregister);
}

bool Regions::AnyToUnregisterBeforeHandOver() const {
  // Wait for registrations in flight, which the next daemon could miss in its list. Also wait for
  // GPU regions, whose memory is freed when this process exits.
  return registering_ > 0 || std::ranges::any_of(regions_, [](const auto& entry) {
           return !entry.second->OnHost() && IsToUnregister(entry);
         });
}

std::map<std::string, uint64_t> Regions::Report(const Caller& caller, bool brief,
                                                v1::GetStatusResponse& status) const {
  std::map<std::string, uint64_t> draining;
  for (const auto& [id, region] : regions_) {
    draining[region->InPool().name] += region->DrainingBytes();
    if (!brief && caller.MaySee(region->Owner().caller)) {
      *status.add_leases() = region->Status();
    }
  }
  status.set_lease_count(Count());
  status.mutable_counters()->set_registrations(registrations_);
  return draining;
}

}  // namespace tensorlease::daemon
