#include "base/fd.h"

#include <sys/stat.h>
#include <unistd.h>

namespace tensorlease::daemon {

Fd& Fd::operator=(Fd&& other) noexcept {
  const Fd previous(std::exchange(number_, other.Release()));
  return *this;
}

Fd::~Fd() {
  if (number_ >= 0) {
    close(number_);
  }
}

uint64_t InodeOf(int descriptor) {
  struct stat file = {};
  return fstat(descriptor, &file) == 0 ? file.st_ino : 0;
}

bool PathLeadsTo(const std::string& path, const Fd& file) {
  struct stat named = {};
  struct stat opened = {};
  return lstat(path.c_str(), &named) == 0 && fstat(file.Get(), &opened) == 0 &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

}  // namespace tensorlease::daemon
