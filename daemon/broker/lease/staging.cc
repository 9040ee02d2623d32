#include "broker/lease/staging.h"

#include <algorithm>
#include <bit>

namespace tensorlease::daemon {
namespace {

// Staging memory that has not been used for this long is released.
constexpr Duration kStagingIdleLimit = std::chrono::seconds(5);

void AddStagingMemory(Regions& regions, const std::shared_ptr<Session>& owner, uint64_t byte_size) {
  BrokerContext& context = regions.context;
  if (owner->ended || context.scheduler.Now() < owner->next_staging ||
      !context.waiting_room.IsEmpty()) {
    return;
  }
  // Rounding up lets requests of slightly different sizes share a region.
  const uint64_t size = RoundUp(byte_size, std::max<uint64_t>(std::bit_floor(byte_size) / 4, 1));
  const LeaseTerms terms = {
      .owner = owner, .pool = context.host_pool, .byte_size = size, .is_staging = true};
  const Bill bill = context.quotas.ForLease(terms);
  const auto leaves_half = [](const Demand& demand) {
    return Add(demand.account->Used(), demand.amount) <= demand.limit.value_or(kTooLarge) / 2;
  };
  if (!std::ranges::all_of(bill, leaves_half)) {
    return;
  }
  regions.Add(terms, Pay(bill)).Open([&context, owner](const auto& opened) {
    if (opened) {
      (*opened)->ReleaseAfter(kStagingIdleLimit);
    } else {
      owner->next_staging = std::max(owner->next_staging, context.scheduler.Now() + kStagingPause);
    }
  });
}

}  // namespace

Region* StagingMemoryFor(Regions& regions, const std::shared_ptr<Session>& owner,
                         uint64_t byte_size) {
  // Small requests must not keep a large region from being released.
  constexpr uint64_t kMostOversize = 4;
  // The upstream looks through all of its regions at each registration.
  constexpr size_t kMostRegions = 64;
  Region* best = nullptr;
  size_t count = 0;
  bool all_registered = true;
  for (const auto& [id, region] : owner->leases) {
    if (!region->Terms().is_staging) {
      continue;
    }
    ++count;
    all_registered &= region->IsRegistered();
    const uint64_t size = region->Terms().AllocatedBytes();
    const bool is_free = region->IsInService() && region->IsRegistered() && !region->IsPinned();
    if (is_free && size >= byte_size && size / kMostOversize <= byte_size &&
        (best == nullptr || size < best->Terms().AllocatedBytes())) {
      best = region.get();
    }
  }
  if (best != nullptr && best->Verify()) {
    best->ReleaseAfter(kStagingIdleLimit);
    return best;
  }
  if (best != nullptr) {
    best->Release();
  }
  if (all_registered && count < kMostRegions) {
    AddStagingMemory(regions, owner, byte_size);
  }
  return nullptr;
}

void ReleaseStagingMemory(Session& session, TimePoint allocate_again) {
  session.next_staging = std::max(session.next_staging, allocate_again);
  // Releasing a region removes it from the session.
  for (auto next = session.leases.begin(); next != session.leases.end();) {
    Region& region = *(next++)->second;
    if (region.Terms().is_staging) {
      region.Release();
    }
  }
}

}  // namespace tensorlease::daemon
