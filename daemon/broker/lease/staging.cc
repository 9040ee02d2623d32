#include "broker/lease/staging.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace tensorlease::daemon {
namespace {

std::vector<Region*> StagingMemoryOf(const Session& session) {
  std::vector<Region*> regions;
  for (const auto& [id, region] : session.leases) {
    if (region->IsStaging()) {
      regions.push_back(region.get());
    }
  }
  return regions;
}

}  // namespace

Region* FindStagingMemory(const Session& session, uint64_t byte_size) {
  // Small requests must not keep a large region from being released.
  constexpr uint64_t kMostOversize = 4;
  Region* best = nullptr;
  for (Region* region : StagingMemoryOf(session)) {
    if (!region->IsInService() || !region->IsRegistered() || region->IsPinned()) {
      continue;
    }
    const uint64_t size = region->Address().byte_size;
    if (size >= byte_size && size / kMostOversize <= byte_size &&
        (best == nullptr || size < best->Address().byte_size)) {
      best = region;
    }
  }
  if (best != nullptr && !best->Verify()) {
    best->Release();
    return nullptr;
  }
  return best;
}

std::optional<uint64_t> SizeOfNextStagingMemory(const Session& session, uint64_t byte_size,
                                                TimePoint now) {
  // The upstream looks through all of its regions at each registration.
  constexpr size_t kMostRegions = 64;
  const std::vector<Region*> regions = StagingMemoryOf(session);
  if (session.ended || now < session.next_staging || regions.size() >= kMostRegions ||
      !std::ranges::all_of(regions, &Region::IsRegistered)) {
    return std::nullopt;
  }
  // Rounding up lets requests of slightly different sizes share a region.
  return RoundUp(byte_size, std::max<uint64_t>(std::bit_floor(byte_size) / 4, 1));
}

void ReleaseStagingMemory(Session& session, TimePoint allocate_again) {
  session.next_staging = std::max(session.next_staging, allocate_again);
  for (Region* region : StagingMemoryOf(session)) {
    region->Release();
  }
}

}  // namespace tensorlease::daemon
