#pragma once

#include <cstdint>

namespace tensorlease::daemon {

// How much host memory to lease if no limit is set: three quarters of the least of /dev/shm, the
// machine's memory and the daemon's cgroup limit. Triton's backends need room in /dev/shm too, and
// pages that the daemon reserves count against its cgroup, whose excess is a kill and not an error.
uint64_t DefaultHostLimit();

}  // namespace tensorlease::daemon
