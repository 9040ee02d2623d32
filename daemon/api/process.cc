#include "api/process.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>

namespace tensorlease::daemon {
namespace {

// In ticks since the boot; empty if the process cannot be seen.
std::string StartTime(uint32_t pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line, '\0');
  // The second field is the program's name, which may hold anything.
  constexpr int kFieldsAfterName = 20;
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  for (int index = 0; index < kFieldsAfterName; ++index) {
    fields >> field;
  }
  return field;
}

// A pid means something only in one PID namespace of one boot. A namespace's number is reused, as
// when a container restarts, so the start of its first process goes with it.
const std::string& OurViewpoint() {
  static const std::string kViewpoint = [] {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    struct stat pid_namespace = {};
    stat("/proc/self/ns/pid", &pid_namespace);
    return fmt::format("{} {} {} ", boot, pid_namespace.st_ino, StartTime(1));
  }();
  return kViewpoint;
}

}  // namespace

std::string MarkOfProcess(uint32_t pid) {
  const std::string started = StartTime(pid);
  return started.empty() ? "" : OurViewpoint() + started;
}

FoundProcess FindProcess(uint32_t pid, const std::string& mark) {
  if (!mark.starts_with(OurViewpoint())) {
    return {};
  }
  Fd pidfd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (!pidfd) {
    return {.has_exited = errno == ESRCH || errno == EINVAL || errno == ENOENT};
  }
  // Read after the pidfd was opened, the mark is of the same process or of none.
  if (MarkOfProcess(pid) != mark) {
    return {.has_exited = true};
  }
  return {.pidfd = std::move(pidfd)};
}

}  // namespace tensorlease::daemon
