// Regions in POSIX shared memory: one file in /dev/shm for each.
//
// The daemon never touches them through a mapping. A client can truncate its file, which would make
// that a bus error; pread and pwrite merely fail.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "broker/memory.h"

namespace tensorlease::daemon {

inline constexpr const char* kShmDirectory = "/dev/shm";

// Each file is open to its client, and to `upstream_uid`.
std::unique_ptr<Memory> MakeHostMemory(std::optional<uint32_t> upstream_uid);

// The FileOpener for /dev/shm. The daemon needs no right to the file, unless it has to copy.
Result<std::unique_ptr<Backing>> OpenClientsFile(const std::string& key, uint32_t uid);

// Fails, with the fix, if this process cannot make files in /dev/shm.
Result<> CheckShmIsWritable();

// Nothing if it has no size.
std::optional<uint64_t> FreeShmBytes();

// The default limit: three quarters of the smallest of /dev/shm, the machine's memory and the
// daemon's cgroup limit. The rest is left because Triton's backends need room in /dev/shm too.
uint64_t DefaultHostLimit();

// Fails if a new region leaves the daemon no room in its cgroup. `held_bytes` includes that region.
// The kernel would not refuse pages beyond the cgroup's limit, but kill the daemon for them.
Result<> CheckCgroup(uint64_t held_bytes, uint64_t new_bytes);

// What is wrong with leasing up to `limit` bytes here, each with its fix.
std::vector<std::string> HostMemoryWarnings(uint64_t limit);

}  // namespace tensorlease::daemon
