#include "base/lock_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

namespace tensorlease::daemon {

Result<LockFile> LockFile::Take(const std::string& path, const std::string& if_held) {
  while (true) {
    Fd file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
    if (!file) {
      return Fail(v1::REASON_INTERNAL, "cannot open the lock file {}: {}", path, ErrnoText(errno));
    }
    if (flock(file.Get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) {
        return Failure(MakeError(v1::REASON_INTERNAL, if_held));
      }
      return Fail(v1::REASON_INTERNAL, "cannot lock {}: {}", path, ErrnoText(errno));
    }
    // Otherwise the last holder removed the file between our open and our lock.
    if (PathLeadsTo(path, file)) {
      return LockFile(path, std::move(file));
    }
  }
}

LockFile::~LockFile() {
  if (file_) {
    unlink(path_.c_str());
  }
}

}  // namespace tensorlease::daemon
