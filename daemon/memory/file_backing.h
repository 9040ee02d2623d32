// What the daemon's files in /dev/shm and its clients' files have in common.
#pragma once

#include <sys/types.h>

#include <cerrno>
#include <utility>

#include "base/fd.h"
#include "base/text.h"
#include "broker/memory.h"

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

class FileBacking : public Backing {
 public:
  FileBacking(Fd file, RegionAddress address)
      : file_(std::move(file)), address_(std::move(address)) {
    address_.inode = InodeOf(file_.Get());
  }

  const Fd& File() const { return file_; }
  const RegionAddress& Address() const override { return address_; }

  // Verify alone passes a deleted file, because it works for as long as it stays mapped.
  Result<> VerifyAddress() const override {
    if (!PathLeadsTo(address_.path, file_)) {
      return Fail(v1::REASON_LEASE_LOST,
                  "its file {} was deleted or replaced, so Triton cannot map it again",
                  Printable(address_.path));
    }
    return Verify();
  }

 protected:
  Fd file_;
  RegionAddress address_;
};

}  // namespace tensorlease::daemon
