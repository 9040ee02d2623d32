#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>

#include "base/fd.h"
#include "base/result.h"

namespace tensorlease::daemon {

// Repeats pread or pwrite until all of `bytes` is done.
Result<> Transfer(auto system_call, const Fd& file, uint64_t offset, auto bytes) {
  while (!bytes.empty()) {
    const ssize_t done =
        system_call(file.Get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done > 0) {
      bytes = bytes.subspan(done);
      offset += done;
    } else if (done == 0 || errno != EINTR) {
      return Fail(v1::REASON_LEASE_LOST, "cannot reach the lease's bytes: {}",
                  done == 0 ? "its file was truncated" : ErrnoText(errno));
    }
  }
  return {};
}

}  // namespace tensorlease::daemon
