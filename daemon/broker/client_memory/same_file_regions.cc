#include "broker/client_memory/same_file_regions.h"

#include <algorithm>

#include "broker/lease/region.h"

namespace tensorlease::daemon {
namespace {

bool HaveSameBytes(const Region& one, const Region& other) {
  return one.Address().inode == other.Address().inode;
}

}  // namespace

void SameFileRegions::Add(const Region& region) {
  regions_.emplace(region.Owner().id, &region);
}

void SameFileRegions::Remove(const Region& region) {
  regions_.erase({region.Owner().id, &region});
}

bool SameFileRegions::OverlapAbandonedRequest(const Region& region, ByteRange range,
                                              Access access) const {
  // A client's deadline expires just before ours, and its next request may arrive in between.
  const TimePoint soon = scheduler_.Now() + std::chrono::milliseconds(5);
  return std::ranges::any_of(regions_, [&](const auto& entry) {
    const Region& other = *entry.second;
    // The last daemon's requests may touch any byte of an inherited region.
    return HaveSameBytes(other, region) &&
           (other.IsInherited() || other.HasPinAbandonedBy(soon, range, access));
  });
}

void SameFileRegions::NoteChange() {
  for (Task& task : std::exchange(waiting_, {})) {
    scheduler_.Soon(std::move(task));
  }
}

uint32_t SameFileRegions::CountOtherOwners(const Region& region) const {
  uint32_t count = 0;
  SessionId counted_last = kNoSession;
  for (const auto& [owner, other] : regions_) {
    if (owner != counted_last && owner != region.Owner().id && other->IsInService() &&
        HaveSameBytes(*other, region)) {
      counted_last = owner;
      ++count;
    }
  }
  return count;
}

bool SameFileRegions::AnyHasKey(const std::string& key) const {
  return std::ranges::any_of(regions_,
                             [&](const auto& entry) { return entry.second->Address().key == key; });
}

}  // namespace tensorlease::daemon
