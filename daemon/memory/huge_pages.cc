#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <memory>

#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

// MADV_COLLAPSE, of Linux 6.1. Unlike a fault, it needs no option on the mount.
constexpr int kCollapse = 25;

// 0 if the kernel has none.
uint64_t ReadHugePageBytes() {
  uint64_t bytes = 0;
  std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
  return bytes;
}

// The kernel collapses only what has at least one page already.
bool Seed(const Fd& file, uint64_t byte_size, uint64_t page_bytes) {
  for (uint64_t offset = 0; offset < byte_size; offset += page_bytes) {
    if (pwrite(file.Get(), "", 1, static_cast<off_t>(offset)) != 1) {
      return false;
    }
  }
  return true;
}

}  // namespace

void TakeHugePages(const Fd& file, uint64_t byte_size) {
  static const uint64_t page_bytes = ReadHugePageBytes();
  if (page_bytes == 0 || byte_size < page_bytes ||
      ftruncate(file.Get(), static_cast<off_t>(byte_size)) != 0) {
    return;
  }
  const uint64_t whole_pages = byte_size - (byte_size % page_bytes);
  const size_t room_bytes = whole_pages + page_bytes;
  void* const room = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) {
    return;
  }
  // The mapping is never touched. Like the file's start, it must lie on a huge page's boundary.
  void* aligned = room;
  size_t left = room_bytes;
  std::align(page_bytes, whole_pages, aligned, left);
  if (Seed(file, whole_pages, page_bytes) &&
      mmap(aligned, whole_pages, PROT_READ, MAP_SHARED | MAP_FIXED, file.Get(), 0) != MAP_FAILED) {
    // Collapsing maps the pages, so they count as the daemon's memory until it lets go of them.
    const uint64_t step = 16 * page_bytes;
    for (uint64_t offset = 0; offset < whole_pages; offset += step) {
      char* const part = static_cast<char*>(aligned) + offset;
      madvise(part, std::min(step, whole_pages - offset), kCollapse);
      madvise(part, std::min(step, whole_pages - offset), MADV_DONTNEED);
    }
  }
  munmap(room, room_bytes);
}

}  // namespace tensorlease::daemon
