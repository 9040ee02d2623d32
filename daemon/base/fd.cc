#include "base/fd.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>

namespace tensorlease::daemon {
namespace {

int DescriptorLimit() {
  rlimit limit = {.rlim_cur = RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(std::min<rlim_t>(limit.rlim_cur, std::numeric_limits<int>::max()));
}

int ReserveOf(int limit) {
  constexpr int kMostReserved = 256;
  return std::min(kMostReserved, limit / 4);
}

}  // namespace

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

int ReservedDescriptors() {
  return ReserveOf(DescriptorLimit());
}

bool IsInReserve(int descriptor, DescriptorUse use) {
  constexpr std::array kQuartersKept = {4, 3, 1};
  const int limit = DescriptorLimit();
  return descriptor >= limit - (ReserveOf(limit) * kQuartersKept.at(static_cast<size_t>(use)) / 4);
}

Fd UnlessInReserve(Fd descriptor, DescriptorUse use) {
  if (descriptor && IsInReserve(descriptor.Get(), use)) {
    descriptor = {};
    errno = EMFILE;
  }
  return descriptor;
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
