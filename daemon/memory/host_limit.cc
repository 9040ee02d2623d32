#include "memory/host_limit.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/text.h"
#include "broker/arithmetic.h"
#include "broker/quota/shm_advice.h"
#include "memory/host_memory.h"

namespace tensorlease::daemon {
namespace {

namespace fs = std::filesystem;

uint64_t ShmBytes() {
  struct statvfs shm = {};
  const bool limited = statvfs(kShmDirectory, &shm) == 0 && shm.f_blocks > 0;
  return limited ? shm.f_blocks * shm.f_frsize : kTooLarge;
}

// The least limit from the hierarchy's root down to the group. In a container the group's path
// may not exist, and the root is then the container's own group.
uint64_t LeastAlong(fs::path folder, const fs::path& group, const char* file) {
  const auto read = [file](const fs::path& from) {
    uint64_t limit = 0;
    return std::ifstream(from / file) >> limit ? limit : kTooLarge;
  };
  uint64_t least = read(folder);
  for (const fs::path& step : group.relative_path()) {
    folder /= step;
    least = std::min(least, read(folder));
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

}  // namespace

uint64_t DefaultHostLimit() {
  return std::min({ShmBytes(), MachineBytes(), CgroupBytes()}) / 4 * 3;
}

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
