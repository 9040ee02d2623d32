// What the kernel tells of a client's process, and finding it again after a restart of the daemon,
// when its pid may be another's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace tensorlease::daemon {

// A descriptor that turns readable when the process that made the connection exits. It is empty
// where the kernel cannot name that process: before Linux 6.5, for one in another PID namespace.
Result<Fd> OpenPidfd(const Fd& socket, uint32_t pid);
// The same for a process that had this mark. It is empty if the process is not visible, and
// nullopt if it has exited.
std::optional<Fd> FindProcess(uint32_t pid, const std::string& mark);

// Each is empty if it cannot be seen. A mark identifies the process even if its pid is reused. So
// does a key, and from Linux 6.9 it does so in any PID namespace.
std::string MarkOfProcess(uint32_t pid);
std::string KeyOfProcess(uint32_t pid, const Fd& pidfd);
std::string CommandOf(uint32_t pid);
std::string UnitOf(uint32_t pid);

// Whether it has exited or has begun to. Its sockets close a moment before its pidfd reports that.
bool IsExiting(uint32_t pid, const Fd& pidfd);

}  // namespace tensorlease::daemon
