#include "memory/host_limit.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

#include "broker/arithmetic.h"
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

}  // namespace

uint64_t DefaultHostLimit() {
  const uint64_t machine = Multiply(sysconf(_SC_PHYS_PAGES), sysconf(_SC_PAGESIZE));
  return std::min({ShmBytes(), machine, CgroupBytes()}) / 4 * 3;
}

}  // namespace tensorlease::daemon
