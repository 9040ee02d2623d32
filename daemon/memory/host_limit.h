// Works out how much host memory can be leased.
//
// Pages that the daemon reserves count against its cgroup, and exceeding that limit kills the
// daemon.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tensorlease::daemon {

// The default limit: three quarters of the smallest of /dev/shm, the machine's memory and the
// daemon's cgroup limit. The rest is left because Triton's backends need room in /dev/shm too.
uint64_t DefaultHostLimit();

// The most that leases can hold and leave the daemon itself room in its cgroup.
uint64_t CgroupRoom();
// That figure and how to change it, for a message.
std::string ExplainCgroupRoom();

// What is wrong with leasing up to `limit` bytes here, each with its fix.
std::vector<std::string> HostMemoryWarnings(uint64_t limit);

}  // namespace tensorlease::daemon
