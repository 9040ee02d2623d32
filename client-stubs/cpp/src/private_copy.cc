#include "private_copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "messages.h"
#include "region.h"

namespace tensorlease::internal {
namespace {

// Only the pages that are touched cost memory.
std::shared_ptr<std::byte> MapPrivate(std::size_t byte_size) {
  void* const address = mmap(nullptr, byte_size, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    const std::string cause = ErrnoText(errno);
    throw Refusal(Reason::kOutOfMemory, "cannot copy a lease that an earlier request still uses: " +
                                            cause + ". Check this process's limit on memory.");
  }
  return {static_cast<std::byte*>(address),
          [byte_size](std::byte* mapped) { munmap(mapped, byte_size); }};
}

}  // namespace

bool PrivateCopy::Overlaps(const Access& access) {
  if (!in_use_) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  bool overlaps = false;
  ForEachPiece(access,
               [&](const Extent& /*here*/, const Extent& /*in_lease*/) { overlaps = true; });
  return overlaps;
}

Extent PrivateCopy::Take(const Access& access) {
  const std::scoped_lock lock(mutex_);
  if (!memory_) {
    const std::size_t size = region_.info.byte_size;
    memory_ = region_.gpu != nullptr ? region_.gpu->Allocate(size) : MapPrivate(size);
    users_ = std::make_shared<char>();
  }
  const std::uint64_t end = access.offset + access.byte_size;
  std::uint64_t done = access.offset;
  const auto fetch_up_to = [&](std::uint64_t limit) {
    if (done < limit) {
      CopyBytes(In(memory_.get(), done, limit), In(region_.memory.get(), done, limit));
    }
  };
  for (const auto& [range_start, range_end] : ranges_) {
    fetch_up_to(std::min(range_start, end));
    done = std::max(done, range_end);
  }
  fetch_up_to(end);
  Remove(access);
  ranges_[access.offset] = end;
  in_use_ = true;

  Extent taken = In(memory_.get(), access.offset, end);
  taken.private_use = users_;
  return taken;
}

void PrivateCopy::CopyToLease(std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  const bool viewed = users_.use_count() > 1;
  for (const Access& access : accesses) {
    ForEachPiece(access,
                 [](const Extent& here, const Extent& in_lease) { CopyBytes(in_lease, here); });
    if (!viewed && access.lease == region_.info.id) {
      Remove(access);
    }
  }
  in_use_ = !ranges_.empty();
}

void PrivateCopy::CopyFromLease(std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses) {
    if (access.writes) {
      ForEachPiece(access,
                   [](const Extent& here, const Extent& in_lease) { CopyBytes(here, in_lease); });
    }
  }
}

void PrivateCopy::Drop() {
  const std::scoped_lock lock(mutex_);
  ranges_.clear();
  memory_.reset();
  in_use_ = false;
}

void PrivateCopy::ForEachPiece(
    const Access& access,
    const std::function<void(const Extent& here, const Extent& in_lease)>& visit) {
  for (const auto& [range_start, range_end] : ranges_) {
    const std::uint64_t start = std::max(range_start, access.offset);
    const std::uint64_t end = std::min(range_end, access.offset + access.byte_size);
    if (access.lease == region_.info.id && start < end) {
      visit(In(memory_.get(), start, end), In(region_.memory.get(), start, end));
    }
  }
}

void PrivateCopy::Remove(const Access& access) {
  const std::uint64_t end = access.offset + access.byte_size;
  for (const auto& [range_start, range_end] : std::exchange(ranges_, {})) {
    if (range_start < access.offset) {
      ranges_[range_start] = std::min(range_end, access.offset);
    }
    if (range_end > end) {
      ranges_[std::max(range_start, end)] = range_end;
    }
  }
}

Extent PrivateCopy::In(std::byte* memory, std::uint64_t start, std::uint64_t end) const {
  return {.data = memory + start, .size = end - start, .gpu = region_.gpu};
}

}  // namespace tensorlease::internal
