// Regions in POSIX shared memory: one file in /dev/shm for each.
//
// The daemon never maps them. A client can truncate its file, which would turn a mapping into a
// bus error; pread and pwrite merely fail.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

inline constexpr const char* kShmDirectory = "/dev/shm";

class HostMemory final : public Memory {
 public:
  // Each file is open to its client, and to `upstream_uid`.
  explicit HostMemory(std::optional<uint32_t> upstream_uid) : upstream_uid_(upstream_uid) {}

  Result<Pool> Locate(const std::string& device) override;
  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override;
  Result<std::unique_ptr<Backing>> Adopt(const Allocation& allocation, uint64_t inode) override;

 private:
  std::optional<uint32_t> upstream_uid_;
};

}  // namespace tensorlease::daemon
