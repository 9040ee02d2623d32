#include "memory/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <fstream>
#include <memory>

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

// The mapping is never touched. It must lie on the boundary of a huge page, as the file's start does.
bool Collapse(const Fd& file, uint64_t offset, uint64_t page_bytes, void* aligned) {
  const auto position = static_cast<off_t>(offset);
  // The kernel collapses only what has at least one page already.
  return pwrite(file.Get(), "", 1, position) == 1 &&
         mmap(aligned, page_bytes, PROT_READ, MAP_SHARED | MAP_FIXED, file.Get(), position) !=
             MAP_FAILED &&
         madvise(aligned, page_bytes, kCollapse) == 0;
}

}  // namespace

void TakeHugePages(const Fd& file, uint64_t byte_size) {
  static const uint64_t page_bytes = ReadHugePageBytes();
  if (page_bytes == 0 || byte_size < page_bytes ||
      ftruncate(file.Get(), static_cast<off_t>(byte_size)) != 0) {
    return;
  }
  const size_t room_bytes = 2 * page_bytes;
  void* const room = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) {
    return;
  }
  void* aligned = room;
  size_t left = room_bytes;
  std::align(page_bytes, page_bytes, aligned, left);
  // A failure means that memory is short or scattered, and the next page would fare no better.
  uint64_t offset = 0;
  while (offset + page_bytes <= byte_size && Collapse(file, offset, page_bytes, aligned)) {
    offset += page_bytes;
  }
  munmap(room, room_bytes);
}

}  // namespace tensorlease::daemon
