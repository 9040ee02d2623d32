#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cerrno>

#include "base/fd.h"

namespace tensorlease::daemon {

// Passes on a descriptor that was opened for a client, unless it is one of the last: then it is
// closed, and errno is EMFILE. The daemon needs those for Triton, to serve the clients that it has.
// The kernel gives out the lowest free number, so a high one means that all below it are taken.
inline Fd UnlessInReserve(Fd descriptor) {
  constexpr rlim_t kMostReserved = 256;
  rlimit limit = {};
  if (descriptor && getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
      descriptor.Get() + std::min(kMostReserved, limit.rlim_cur / 4) >= limit.rlim_cur) {
    descriptor = {};
    errno = EMFILE;
  }
  return descriptor;
}

}  // namespace tensorlease::daemon
