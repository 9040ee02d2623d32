#include "config/read_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/fd.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

Failure CannotRead(const std::string& path, int error) {
  return Fail(v1::REASON_INVALID_REQUEST, "cannot read '{}': {}", Printable(path),
              ErrnoText(error));
}

size_t KnownSize(const Fd& file) {
  struct stat status = {};
  return fstat(file.Get(), &status) == 0 ? status.st_size : 0;
}

}  // namespace

Result<std::string> ReadFile(const std::string& path, bool (*is_hopeless)(std::string_view)) {
  const Fd file(path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) {
    return CannotRead(path, errno);
  }
  constexpr size_t kLargestReserve = size_t{1} << 30;
  std::string bytes;
  bytes.reserve(std::min(KnownSize(file), kLargestReserve));
  std::array<char, 65536> chunk = {};
  while (!is_hopeless(bytes)) {
    const ssize_t count = read(file.Get(), chunk.data(), chunk.size());
    if (count == 0) {
      break;
    }
    if (count > 0) {
      bytes.append(chunk.data(), count);
    } else if (errno != EINTR) {
      return CannotRead(path, errno);
    }
  }
  return bytes;
}

}  // namespace tensorlease::daemon
