#include "broker/regions.h"

#include <algorithm>
#include <tuple>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {

Regions::Regions(Scheduler& scheduler, Upstream& upstream, std::string name_prefix)
    : context_{.scheduler = scheduler,
               .upstream = upstream,
               .name_prefix = std::move(name_prefix),
               .on_gone = [this](const Region& region) { OnGone(region); }} {
  pools_.try_emplace(kHostPool);
}

void Regions::Open(const std::shared_ptr<Session>& owner, const Source& source, const Pool& pool,
                   uint64_t byte_size, std::string fallback_reason,
                   Done<std::shared_ptr<Region>> done) {
  if (owner->ended) {
    done(Fail(v1::REASON_CANCELLED, "the session ended before its lease was granted"));
    return;
  }
  PoolUse& use = pools_[pool.name];
  use.limit = pool.limit;
  const uint64_t charged = RoundUp(byte_size, pool.granularity);
  // No machine has as much, and below this the accounts cannot overflow.
  constexpr uint64_t kAbsurdSize = uint64_t{1} << 48;
  if (charged > kAbsurdSize) {
    ++use.refused;
    done(Fail(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: no {} has that much",
              FormatBytes(byte_size), pool.name == kHostPool ? "/dev/shm" : "GPU"));
    return;
  }
  if (pool.limit != 0 && use.bytes.Used() + charged > pool.limit) {
    ++use.refused;
    done(Fail(v1::REASON_OUT_OF_MEMORY,
              "cannot lease {} on {}: {} of its limit of {} is in use. Release leases, or raise "
              "the limit in the daemon's configuration",
              FormatBytes(charged), pool.name, FormatBytes(use.bytes.Used()),
              FormatBytes(pool.limit)));
    return;
  }

  const LeaseId id{++last_id_};
  const auto region = std::make_shared<Region>(
      context_, Region::Terms{.id = id,
                              .owner = owner,
                              .source = source,
                              .pool = pool,
                              .byte_size = byte_size,
                              .fallback_reason = std::move(fallback_reason),
                              .charge = Charge(use.bytes, charged)});
  // The owner is recorded first, so that its death during the allocation leaks nothing.
  regions_.emplace(id, region);
  owner->leases.emplace(id, region);
  region->Open([&use, region, done = std::move(done)](Result<> granted) mutable {
    if (!granted && granted.error().reason() == v1::REASON_OUT_OF_MEMORY) {
      ++use.refused;
    }
    done(std::move(granted).map([&] { return region; }));
  });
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
  // The list says nothing of a registration that finishes after it was asked for.
  std::map<LeaseId, std::string> expected;
  for (const auto& [id, region] : regions_) {
    if (region->IsReady()) {
      expected.emplace(id, region->Name());
    }
  }
  ++sweeps_;
  context_.upstream.ListRegions([this, expected = std::move(expected)](Result<RegionList> listed) {
    --sweeps_;
    if (!listed) {
      return;
    }
    for (const auto& [id, name] : expected) {
      const auto region = regions_.find(id);
      if (region != regions_.end() && !listed->contains(name)) {
        region->second->Forgotten(name);
      }
    }
    Sweep(std::move(*listed));
  });
}

// Unregisters what a predecessor left, or what we dropped while the upstream was away.
void Regions::Sweep(RegionList listed) {
  for (const auto& [id, region] : regions_) {
    listed.erase(region->Name());
  }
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

void Regions::Exit() {
  context_.exiting = true;
  for (const auto& [id, region] : regions_) {
    region->Release();
  }
}

bool Regions::AnyUpstream() const {
  const auto is_named = [](const auto& entry) { return !entry.second->Name().empty(); };
  return sweeps_ > 0 || std::ranges::any_of(regions_, is_named);
}

void Regions::Report(const Caller& caller, v1::GetStatusResponse& status) const {
  std::map<std::string, uint64_t> draining;
  for (const auto& [id, region] : regions_) {
    draining[region->InPool().name] += region->DrainingBytes();
    if (caller.MaySee(region->Owner().caller)) {
      *status.add_leases() = region->Status();
    }
  }
  const auto report_pool = [&](const std::string& name, const PoolUse& use) {
    v1::MemoryStatus& memory = *status.add_memory();
    memory.set_name(name);
    memory.set_limit_bytes(use.limit);
    memory.set_leased_bytes(use.bytes.Used() - draining[name]);
    memory.set_draining_bytes(draining[name]);
    memory.set_refused(use.refused);
  };
  report_pool(kHostPool, pools_.at(kHostPool));
  for (const auto& [name, use] : pools_) {
    if (name != kHostPool) {
      report_pool(name, use);
    }
  }
  status.mutable_counters()->set_registrations(context_.registrations);
}

}  // namespace tensorlease::daemon
