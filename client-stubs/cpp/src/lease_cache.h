// A cache of idle leases, so that the next lease needs no call, registration or page fault. The
// cache releases nothing itself: its caller releases the regions that it returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "deadline.h"
#include "fork.h"
#include "region.h"

namespace tensorlease::internal {

using Regions = std::vector<std::unique_ptr<Region>>;

// How far a new lease's size is rounded up, so that it serves other sizes later.
enum class Fit : std::uint8_t {
  kSnug,   // By an eighth at most: the caller may keep it for long.
  kRoomy,  // To a power of two: it is needed for one request, of a size that may vary.
};

class LeaseCache {
 public:
  LeaseCache(std::size_t byte_limit, Duration idle_limit);

  // The size to lease when the cache has nothing for `byte_size`.
  std::size_t SizeClass(std::size_t byte_size, Fit fit) const;

  // Returns the best fit, unless that is far too large.
  std::unique_ptr<Region> Take(std::size_t byte_size, const std::string& cache_key);
  // Returns the regions that no longer fit in the cache.
  Regions Put(std::unique_ptr<Region> region);

  Regions TakeAll();
  Regions TakeLease(std::uint64_t id);
  Regions TakeExpired();
  // Removes all regions, and caches none from now on.
  Regions Close();

  // When the longest idle region expires. None if the cache is empty.
  std::optional<Deadline> NextExpiry() const;

 private:
  struct Idle {
    std::unique_ptr<Region> region;
    Deadline expiry;
  };

  Regions TakeIf(const std::function<bool(const Idle&)>& unwanted);

  const std::size_t byte_limit_;
  const Duration idle_limit_;

  // Guarded by ForkMutex, so that a child can unmap them: else it would keep their pages for good.
  std::vector<Idle> idle_;  // Oldest first.
  std::size_t idle_bytes_ = 0;
  bool closed_ = false;
  ForkHook hook_;
};

}  // namespace tensorlease::internal
