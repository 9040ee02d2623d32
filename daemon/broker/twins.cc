#include "broker/twins.h"

#include <algorithm>

#include "broker/region.h"

namespace tensorlease::daemon {
namespace {

bool HaveSameBytes(const Region& one, const Region& other) {
  return one.Address().inode == other.Address().inode;
}

}  // namespace

void Twins::Add(const Region& region) {
  regions_.emplace(region.Owner().id, &region);
}

void Twins::Remove(const Region& region) {
  regions_.erase({region.Owner().id, &region});
}

bool Twins::AreHaunted(const Region& region, ByteRange range, Access access) const {
  // A client's deadline passes a moment before ours, and its next request may come in between.
  const TimePoint soon = scheduler_.Now() + std::chrono::milliseconds(5);
  return std::ranges::any_of(regions_, [&](const auto& entry) {
    const Region& twin = *entry.second;
    // No one knows which bytes the last daemon's requests may touch.
    return HaveSameBytes(twin, region) &&
           (twin.IsInherited() || twin.HasPinAbandonedBy(soon, range, access));
  });
}

void Twins::NoteChange() {
  for (Task& task : std::exchange(waiting_, {})) {
    scheduler_.Soon(std::move(task));
  }
}

uint32_t Twins::CountOtherOwners(const Region& region) const {
  uint32_t count = 0;
  SessionId counted_last = kNoSession;
  for (const auto& [owner, twin] : regions_) {
    if (owner != counted_last && owner != region.Owner().id && twin->IsInService() &&
        HaveSameBytes(*twin, region)) {
      counted_last = owner;
      ++count;
    }
  }
  return count;
}

bool Twins::AnyHasKey(const std::string& key) const {
  return std::ranges::any_of(regions_,
                             [&](const auto& entry) { return entry.second->Address().key == key; });
}

}  // namespace tensorlease::daemon
