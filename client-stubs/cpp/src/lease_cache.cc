#include "lease_cache.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

namespace tensorlease::internal {
namespace {

constexpr std::size_t kSmallestClass = std::size_t{64} << 10U;
// Above this, doubling would waste too much of /dev/shm.
constexpr std::size_t kLargestRoomyClass = std::size_t{32} << 20U;
// A region serves requests down to this fraction of its size.
constexpr std::size_t kMostSlack = 4;
// The daemon allocates on a GPU in whole units of this size.
constexpr std::size_t kGpuGranule = std::size_t{2} << 20U;
constexpr std::size_t kMostRegions = 256;

}  // namespace

LeaseCache::LeaseCache(std::size_t byte_limit, Duration idle_limit)
    : byte_limit_(byte_limit), idle_limit_(idle_limit), hook_([this] { idle_.clear(); }) {}

std::size_t LeaseCache::SizeClass(std::size_t byte_size, Fit fit) const {
  std::size_t step = std::max(std::bit_floor(byte_size) / 8, kSmallestClass);
  if (fit == Fit::kRoomy && byte_size <= kLargestRoomyClass) {
    step = std::max(std::bit_ceil(byte_size), kSmallestClass);
  }
  const std::size_t rounded = (byte_size + step - 1) / step * step;
  const bool poolable = rounded >= byte_size && rounded <= byte_limit_;
  return poolable ? rounded : byte_size;
}

std::unique_ptr<Region> LeaseCache::Take(std::size_t byte_size, const std::string& cache_key) {
  const std::scoped_lock lock(ForkMutex());
  auto best = idle_.end();
  for (auto candidate = idle_.begin(); candidate != idle_.end(); ++candidate) {
    const Region& region = *candidate->region;
    const std::size_t size = region.info.byte_size;
    const std::size_t smallest = region.gpu != nullptr ? kGpuGranule : kSmallestClass;
    const bool fits = size >= byte_size && size / kMostSlack <= std::max(byte_size, smallest);
    // Among equal sizes take the newest. Its pages are warm, and surplus older ones can then
    // expire.
    if (fits && region.cache_key == cache_key &&
        (best == idle_.end() || size <= best->region->info.byte_size)) {
      best = candidate;
    }
  }
  if (best == idle_.end()) {
    return nullptr;
  }
  std::unique_ptr<Region> region = std::move(best->region);
  idle_.erase(best);
  idle_bytes_ -= region->info.byte_size;
  return region;
}

Regions LeaseCache::Put(std::unique_ptr<Region> region) {
  Regions surplus;
  const std::scoped_lock lock(ForkMutex());
  if (closed_ || region->info.byte_size > byte_limit_) {
    surplus.push_back(std::move(region));
    return surplus;
  }
  idle_bytes_ += region->info.byte_size;
  idle_.push_back({.region = std::move(region), .expiry = Deadline(idle_limit_)});
  while (idle_bytes_ > byte_limit_ || idle_.size() > kMostRegions) {
    idle_bytes_ -= idle_.front().region->info.byte_size;
    surplus.push_back(std::move(idle_.front().region));
    idle_.erase(idle_.begin());
  }
  return surplus;
}

Regions LeaseCache::TakeIf(const std::function<bool(const Idle&)>& unwanted) {
  Regions taken;
  const std::scoped_lock lock(ForkMutex());
  for (Idle& idle : idle_) {
    if (unwanted(idle)) {
      idle_bytes_ -= idle.region->info.byte_size;
      taken.push_back(std::move(idle.region));
    }
  }
  std::erase_if(idle_, [](const Idle& idle) { return idle.region == nullptr; });
  return taken;
}

Regions LeaseCache::TakeAll() {
  return TakeIf([](const Idle&) { return true; });
}

Regions LeaseCache::TakeLease(std::uint64_t id) {
  return TakeIf([id](const Idle& idle) { return idle.region->info.id == id; });
}

Regions LeaseCache::TakeExpired() {
  return TakeIf([](const Idle& idle) { return idle.expiry.passed(); });
}

Regions LeaseCache::Close() {
  {
    const std::scoped_lock lock(ForkMutex());
    closed_ = true;
  }
  return TakeAll();
}

std::optional<Deadline> LeaseCache::NextExpiry() const {
  const std::scoped_lock lock(ForkMutex());
  if (idle_.empty()) {
    return std::nullopt;
  }
  return idle_.front().expiry;
}

}  // namespace tensorlease::internal
