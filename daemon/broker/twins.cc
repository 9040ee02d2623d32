#include "broker/twins.h"

#include <algorithm>

#include "broker/region.h"

namespace tensorlease::daemon {
namespace {

bool HaveSameBytes(const Region& one, const Region& other) {
  return one.Address().inode == other.Address().inode;
}

}  // namespace

bool Twins::AreHaunted(const Region& region, ByteRange range) const {
  // A client's deadline passes a moment before ours, and its next request may come in between.
  const TimePoint soon = scheduler_.Now() + std::chrono::milliseconds(5);
  return std::ranges::any_of(regions_, [&](const Region* twin) {
    // No one knows which bytes the last daemon's requests may touch.
    return HaveSameBytes(*twin, region) &&
           (twin->IsInherited() || twin->HasPinAbandonedBy(soon, range));
  });
}

void Twins::NoteChange() {
  for (Task& task : std::exchange(waiting_, {})) {
    scheduler_.Soon(std::move(task));
  }
}

uint32_t Twins::CountOtherOwners(const Region& region) const {
  std::set<SessionId> owners;
  for (const Region* twin : regions_) {
    if (twin->IsInService() && HaveSameBytes(*twin, region)) {
      owners.insert(twin->Owner().id);
    }
  }
  owners.erase(region.Owner().id);
  return owners.size();
}

bool Twins::AnyHasKey(const std::string& key) const {
  return std::ranges::any_of(regions_,
                             [&](const Region* twin) { return twin->Address().key == key; });
}

}  // namespace tensorlease::daemon
