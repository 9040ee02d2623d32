// Regions in POSIX shared memory: one file in /dev/shm for each.
//
// The daemon never touches them through a mapping. A client can truncate its file, which would make
// that a bus error; pread and pwrite merely fail.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "broker/memory.h"

namespace tensorlease::daemon {

inline constexpr const char* kShmDirectory = "/dev/shm";

// Fails, with the fix, if this process cannot make files there.
Result<> CheckShmIsWritable();

// Nothing if it has no size.
std::optional<uint64_t> FreeShmBytes();

// Fills as much of a new, empty file in /dev/shm with zeroed huge pages as the kernel will. They
// are several times quicker to get, to map and to free than small ones. Whatever is left stays a
// hole. Blocks.
void TakeHugePages(const Fd& file, uint64_t byte_size);

// The FileOpener for /dev/shm. The daemon needs no right to the file, unless it has to copy.
Result<std::unique_ptr<Backing>> OpenClientsFile(const std::string& key, uint32_t uid);

class HostMemory final : public Memory {
 public:
  // Each file is open to its client, and to `upstream_uid`.
  explicit HostMemory(std::optional<uint32_t> upstream_uid);

  Result<Pool> Locate(const std::string& device) override;
  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override;
  Result<std::unique_ptr<Backing>> Adopt(const Allocation& allocation, uint64_t inode) override;

 private:
  Result<> CheckCgroup(uint64_t byte_size);

  std::optional<uint32_t> upstream_uid_;
  // The size of all regions, which count themselves in and out.
  std::shared_ptr<std::atomic<uint64_t>> held_bytes_;
  // The latest result of CgroupRoom.
  std::atomic<uint64_t> cgroup_room_;
};

}  // namespace tensorlease::daemon
