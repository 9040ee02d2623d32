#include "base/fd.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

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

std::optional<std::string_view> ReceiveSome(const Fd& socket) {
  static std::array<char, kReadBytes> buffer;
  errno = 0;
  const ssize_t size = recv(socket.Get(), buffer.data(), buffer.size(), 0);
  if (size <= 0 && errno != EAGAIN && errno != EINTR) {
    return std::nullopt;
  }
  return std::string_view(buffer.data(), std::max<ssize_t>(size, 0));
}

std::optional<size_t> SendSome(const Fd& socket, std::string_view bytes) {
  const ssize_t size =
      bytes.empty() ? 0 : send(socket.Get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (size < 0 && errno != EAGAIN && errno != EINTR) {
    return std::nullopt;
  }
  return std::max<ssize_t>(size, 0);
}

}  // namespace tensorlease::daemon
