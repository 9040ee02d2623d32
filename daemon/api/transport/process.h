// What the kernel tells of a client's process, and finding it again after a restart of the daemon,
// when its pid may be another's.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"

namespace tensorlease::daemon {

// Returns a string that identifies the process even if its pid is reused. Empty if it is not
// visible.
std::string MarkOfProcess(uint32_t pid);

// The same for a process in any PID namespace. Empty before Linux 6.9.
std::string MarkOfPidfd(const Fd& pidfd);

// Each is empty if it cannot be seen.
std::string CommandOf(uint32_t pid);
std::string UnitOf(uint32_t pid);

// Whether it has begun to exit. Its sockets close a moment before its pidfd reports that.
bool IsExiting(uint32_t pid);

struct FoundProcess {
  bool has_exited = false;
  // Becomes readable when the process exits. Empty if it has exited, or is not visible.
  Fd pidfd;
};

FoundProcess FindProcess(uint32_t pid, const std::string& mark);

}  // namespace tensorlease::daemon
