// Private memory that takes the caller's writes while an abandoned request still uses a lease.
//
// Such a request may never end, so the caller must neither wait for it nor change its inputs. The
// ranges that the caller touches are therefore copied to private memory. The next request that uses
// them copies them back into the lease. While a view of the private memory exists, the ranges stay
// there, and every request copies them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "extent.h"
#include "pin_table.h"

namespace tensorlease::internal {

struct Region;

// The methods ignore accesses to other leases.
class PrivateCopy {
 public:
  explicit PrivateCopy(const Region& region) : region_(region) {}

  // Whether any range lies here. It takes no lock.
  bool in_use() const { return in_use_; }
  bool Overlaps(const Access& access);

  // Copies here the parts of the range that are not here yet, and returns its bytes.
  Extent Take(const Access& access);
  // Copies the private parts of these ranges into the lease. No request may be using them.
  void CopyToLease(std::span<const Access> accesses);
  // Copies what a request has written, so that views of this memory show it.
  void CopyFromLease(std::span<const Access> accesses);
  // For a lease of which no view is left.
  void Drop();

 private:
  void ForEachPiece(const Access& access,
                    const std::function<void(const Extent& here, const Extent& in_lease)>& visit);
  void Remove(const Access& access);
  Extent In(std::byte* memory, std::uint64_t start, std::uint64_t end) const;

  const Region& region_;
  std::atomic<bool> in_use_ = false;

  std::mutex mutex_;
  // As large as the lease, so that each range has one address, however ranges overlap.
  std::shared_ptr<std::byte> memory_;
  // From the start of each range that lies here to its end. They are disjoint.
  std::map<std::uint64_t, std::uint64_t> ranges_;
  // Shared with each Extent that was given out.
  std::shared_ptr<const void> users_;
};

}  // namespace tensorlease::internal
