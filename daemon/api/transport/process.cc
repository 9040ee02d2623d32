#include "api/transport/process.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

std::string ReadProc(uint32_t pid, const char* file) {
  std::string text;
  std::getline(std::ifstream(fmt::format("/proc/{}/{}", pid, file)), text, '\0');
  return text;
}

const std::string& BootId() {
  static const std::string kBoot = [] {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    return boot;
  }();
  return kBoot;
}

// Numbered as in proc(5), from 3 on. Empty if the process cannot be seen.
std::string StatField(uint32_t pid, int number) {
  const std::string line = ReadProc(pid, "stat");
  // The second field is the program's name, which may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string field;
  for (int index = 3; index <= number; ++index) {
    fields >> field;
  }
  return field;
}

// In ticks since the boot.
std::string StartTime(uint32_t pid) {
  return StatField(pid, 22);
}

// Identifies our boot and PID namespace, since a pid is valid only within those. Namespace numbers
// are reused, as when a container restarts, so this includes the start time of its first process.
const std::string& OurViewpoint() {
  static const std::string kViewpoint = [] {
    struct stat pid_namespace = {};
    stat("/proc/self/ns/pid", &pid_namespace);
    return fmt::format("{} {} {} ", BootId(), pid_namespace.st_ino, StartTime(1));
  }();
  return kViewpoint;
}

int PidfdOfPid(uint32_t pid) {
  return static_cast<int>(syscall(SYS_pidfd_open, pid, 0));
}

// Returns the pidfd, or -1 with errno set.
int PidfdOfPeer(const Fd& socket, uint32_t pid) {
  // SO_PEERPIDFD, which Debian 12's headers lack.
  constexpr int kPeerPidfdOption = 77;
  // The server will soon close such a connection.
  if (IsInReserve(socket.Get(), DescriptorUse::kSession)) {
    errno = EMFILE;
    return -1;
  }
  int pidfd = -1;
  socklen_t size = sizeof pidfd;
  if (getsockopt(socket.Get(), SOL_SOCKET, kPeerPidfdOption, &pidfd, &size) == 0) {
    return pidfd;
  }
  return errno == ENOPROTOOPT && pid != 0 ? PidfdOfPid(pid) : -1;
}

}  // namespace

Result<Fd> OpenPidfd(const Fd& socket, uint32_t pid) {
  Fd pidfd = UnlessInReserve(Fd(PidfdOfPeer(socket, pid)), DescriptorUse::kSession);
  const int error = errno;
  // ENOSYS and EPERM are what old kernels and container sandboxes say.
  if (pidfd || error == ENOPROTOOPT || error == ENOSYS || error == EPERM) {
    return pidfd;
  }
  if (error == ESRCH || error == EINVAL) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "the process that made this connection has exited: after a fork, connect anew");
  }
  if (error == EMFILE || error == ENFILE) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "cannot open a session: the daemon has no file descriptors left. Close connections "
                "or release leases, and connect anew; or raise its limit on open files");
  }
  return Fail(v1::REASON_INTERNAL, "cannot watch the client's process: {}", ErrnoText(error));
}

std::optional<Fd> FindProcess(uint32_t pid, const std::string& mark) {
  if (!mark.starts_with(OurViewpoint())) {
    return Fd();
  }
  Fd pidfd = UnlessInReserve(Fd(PidfdOfPid(pid)), DescriptorUse::kSession);
  // Check the mark after opening the pidfd, so that a match proves the pidfd is for that process.
  const bool has_exited =
      pidfd ? MarkOfProcess(pid) != mark : errno == ESRCH || errno == EINVAL || errno == ENOENT;
  return has_exited ? std::nullopt : std::optional(std::move(pidfd));
}

std::string MarkOfProcess(uint32_t pid) {
  const std::string started = StartTime(pid);
  return started.empty() ? "" : OurViewpoint() + started;
}

std::string KeyOfProcess(uint32_t pid, const Fd& pidfd) {
  if (pidfd && pid != 0) {
    return fmt::format("{} pid {}", MarkOfProcess(pid), pid);
  }
  // Only pidfs gives each process a unique inode.
  constexpr int64_t kPidfsMagic = 0x50494446;
  struct statfs file_system = {};
  if (fstatfs(pidfd.Get(), &file_system) != 0 || file_system.f_type != kPidfsMagic) {
    return {};
  }
  return fmt::format("{} pidfd {}", BootId(), InodeOf(pidfd.Get()));
}

std::string CommandOf(uint32_t pid) {
  const std::string line = ReadProc(pid, "comm");
  return ValidUtf8(line.substr(0, line.rfind('\n')));
}

std::string UnitOf(uint32_t pid) {
  // The innermost unit of "0::/system.slice/cam-dock.service/worker".
  std::string unit;
  std::istringstream lines(ReadProc(pid, "cgroup"));
  for (std::string line; std::getline(lines, line) && unit.empty();) {
    std::istringstream path(line);
    for (std::string part; std::getline(path, part, '/');) {
      if (part.ends_with(".service") || part.ends_with(".scope")) {
        unit = part;
      }
    }
  }
  return ValidUtf8(unit);
}

bool IsExiting(uint32_t pid, const Fd& pidfd) {
  constexpr uint64_t kExitingFlag = 0x4;
  const uint64_t flags = std::strtoull(StatField(pid, 9).c_str(), nullptr, 10);
  // The pidfd is asked second, since an exiting process may vanish from /proc at any moment.
  pollfd exited = {.fd = pidfd.Get(), .events = POLLIN};
  return (flags & kExitingFlag) != 0 || poll(&exited, 1, 0) > 0;
}

}  // namespace tensorlease::daemon
