// Works out whether host memory can be leased, and how much.
#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "broker/arithmetic.h"
#include "broker/memory.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

namespace fs = std::filesystem;

uint64_t ShmBytes() {
  struct statvfs shm = {};
  const bool limited = statvfs(kShmDirectory, &shm) == 0 && shm.f_blocks > 0;
  return limited ? shm.f_blocks * shm.f_frsize : kTooLarge;
}

// The least limit from the hierarchy's root down to the group, whose path starts with a slash. In a
// container that path may not exist, and the root is then the container's own group.
uint64_t LeastAlong(fs::path folder, const fs::path& group, const char* file) {
  uint64_t least = kTooLarge;
  for (const fs::path& step : group) {
    folder /= step.relative_path();
    if (uint64_t limit = 0; std::ifstream(folder / file) >> limit) {
      least = std::min(least, limit);
    }
  }
  return least;
}

uint64_t CgroupBytes() {
  uint64_t least = kTooLarge;
  std::ifstream groups("/proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, group)) {
    if (controllers.empty()) {
      least = std::min(least, LeastAlong("/sys/fs/cgroup", group, "memory.max"));
    } else if (controllers == "memory") {
      least = std::min(least, LeastAlong("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes"));
    }
  }
  return least;
}

uint64_t MachineBytes() {
  return Multiply(sysconf(_SC_PHYS_PAGES), sysconf(_SC_PAGESIZE));
}

// The most that leases can hold and leave the daemon itself room in its cgroup.
uint64_t CgroupRoom() {
  constexpr uint64_t kForTheDaemon = uint64_t{64} << 20;
  const uint64_t limit = CgroupBytes();
  return limit - std::min(limit / 4, kForTheDaemon);
}

std::string ExplainCgroupRoom() {
  return fmt::format(
      "the daemon's cgroup is limited to {}, which leaves {} for leases. Raise MemoryMax= or the "
      "container's memory limit, or lower limits.total.memory",
      FormatBytes(CgroupBytes()), FormatBytes(CgroupRoom()));
}

}  // namespace

Result<> CheckShmIsWritable() {
  if (faccessat(AT_FDCWD, kShmDirectory, W_OK | X_OK, AT_EACCESS) == 0) {
    return {};
  }
  switch (errno) {
    case EROFS:
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "{0} is read-only for the daemon. Mount it writable: `mount -o remount,rw {0}`, "
                  "or without `ro` or `readOnly` in a container",
                  kShmDirectory);
    case ENOENT:
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "the daemon has no {}. Mount a tmpfs there. In Docker, do not use --ipc=none",
                  kShmDirectory);
    case EACCES:
      return Fail(
          v1::REASON_MEMORY_UNAVAILABLE,
          "the daemon's user may not write to {0}. Give it its usual mode: `chmod 1777 {0}`",
          kShmDirectory);
    default:
      // Some sandboxes forbid this check but allow the write, so do not fail.
      return {};
  }
}

std::optional<uint64_t> FreeShmBytes() {
  struct statvfs shm = {};
  // A tmpfs that has no size limit reports no blocks at all.
  if (statvfs(kShmDirectory, &shm) != 0 || shm.f_blocks == 0) {
    return std::nullopt;
  }
  return shm.f_bavail * shm.f_frsize;
}

uint64_t DefaultHostLimit() {
  return std::min({ShmBytes(), MachineBytes(), CgroupBytes()}) / 4 * 3;
}

Result<> CheckCgroup(uint64_t held_bytes, uint64_t new_bytes) {
  static std::atomic<uint64_t> room = CgroupRoom();
  // The limit can change. Beside reserving this much, reading it anew costs nothing.
  constexpr uint64_t kLargeBytes = uint64_t{8} << 20;
  if (new_bytes >= kLargeBytes || held_bytes > room) {
    room = CgroupRoom();
  }
  if (held_bytes > room) {
    return Fail(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {}", FormatBytes(new_bytes),
                ExplainCgroupRoom());
  }
  return {};
}

std::vector<std::string> HostMemoryWarnings(uint64_t limit) {
  constexpr uint64_t kDockersShm = uint64_t{64} << 20;
  const std::string too_high = fmt::format("limits.total.memory is {}, but", FormatBytes(limit));
  const uint64_t shm = ShmBytes();
  std::vector<std::string> warnings;
  if (limit > CgroupRoom()) {
    warnings.push_back(fmt::format("{} {}", too_high, ExplainCgroupRoom()));
  } else if (limit > MachineBytes()) {
    warnings.push_back(fmt::format("{} this machine has only {} of memory. Lower it", too_high,
                                   FormatBytes(MachineBytes())));
  }
  if (limit > shm) {
    warnings.push_back(fmt::format("{} {} holds only {}. Lower it, or enlarge {}: {}", too_high,
                                   kShmDirectory, FormatBytes(shm), kShmDirectory,
                                   kHowToEnlargeShm));
  } else if (shm <= kDockersShm && limit == DefaultHostLimit()) {
    warnings.push_back(fmt::format("{} holds only {}, which leaves {} for leases. Enlarge it: {}",
                                   kShmDirectory, FormatBytes(shm), FormatBytes(limit),
                                   kHowToEnlargeShm));
  }
  return warnings;
}

}  // namespace tensorlease::daemon
