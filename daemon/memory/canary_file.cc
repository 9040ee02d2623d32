#include "memory/canary_file.h"

#include <unistd.h>

#include "base/random.h"
#include "base/region_name.h"

namespace tensorlease::daemon {

CanaryFile::CanaryFile(Memory& memory, const std::string& run_prefix)
    : memory_(memory),
      file_name_(run_prefix + "canary"),
      region_name_(WithSecret(file_name_, RandomNumber())) {}

Result<RegionAddress> CanaryFile::Address() {
  if (IsMapped()) {
    const auto now = std::chrono::time_point_cast<Duration>(std::chrono::steady_clock::now());
    replaced_.emplace(now, std::move(backing_));
  }
  if (backing_ != nullptr && backing_->VerifyAddress()) {
    return backing_->Address();
  }
  // This frees a descriptor for the new file, should clients have taken all others.
  backing_.reset();
  // Use a new name each time, because another user may have taken one that was visible before.
  const std::string name = std::exchange(file_name_used_, true)
                               ? fmt::format("{}-{:016x}", file_name_, RandomNumber())
                               : file_name_;
  auto allocated = memory_.Locate("").and_then([&](const Pool& pool) {
    return memory_.Allocate(
        {.pool = pool, .name = name, .byte_size = pool.granularity, .uid = geteuid()});
  });
  RETURN_IF_ERROR(allocated);
  backing_ = std::move(*allocated);
  return backing_->Address();
}

bool CanaryFile::IsMappedByUpstreamReplacedSince(TimePoint time) {
  std::erase_if(replaced_, [](const auto& entry) { return !entry.second->IsOpenElsewhere(); });
  return replaced_.lower_bound(time) != replaced_.end();
}

void CanaryFile::Remove() {
  backing_.reset();
  replaced_.clear();
}

}  // namespace tensorlease::daemon
