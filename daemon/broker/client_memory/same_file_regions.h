// The borrowed regions of all sessions that share a file name or CUDA handle. They may share bytes,
// as when a restarted worker registers the file that its predecessor's last request is still
// writing.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/scheduler.h"
#include "broker/arithmetic.h"
#include "broker/ids.h"

namespace tensorlease::daemon {

class Region;
enum class Access : uint8_t;

class SameFileRegions {
 public:
  explicit SameFileRegions(Scheduler& scheduler) : scheduler_(scheduler) {}

  void Add(const Region& region);
  void Remove(const Region& region);

  // Whether an abandoned request may still write these bytes, or read bytes that we would write.
  bool OverlapAbandonedRequest(const Region& region, ByteRange range, Access access) const;
  // `task` runs when the result of OverlapAbandonedRequest may have changed.
  void AfterChange(Task task) { waiting_.push_back(std::move(task)); }
  void NoteChange();

  // How many live sessions besides the region's own have the same bytes.
  uint32_t CountOtherOwners(const Region& region) const;
  bool AnyHasKey(const std::string& key) const;

 private:
  Scheduler& scheduler_;
  // By owner.
  std::set<std::pair<SessionId, const Region*>> regions_;
  std::vector<Task> waiting_;
};

}  // namespace tensorlease::daemon
