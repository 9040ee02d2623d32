#include "cli/output_files.h"

#include <absl/strings/ascii.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "base/fd.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

Failure CannotSave(const std::filesystem::path& path, int error) {
  return Fail(v1::REASON_INVALID_REQUEST, "cannot save to '{}': {}", Printable(path.string()),
              ErrnoText(error));
}

// False, with errno set, if it fails.
bool WriteAndClose(Fd file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file.Get(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return close(file.Release()) == 0;
}

}  // namespace

std::string FileStem(std::string_view tensor_name) {
  std::string stem;
  for (const char letter : tensor_name) {
    const bool hides_file = letter == '.' && stem.empty();
    if (letter == '/' || letter == '%' || absl::ascii_iscntrl(letter) || hides_file) {
      stem += fmt::format("%{:02X}", static_cast<uint8_t>(letter));
    } else {
      stem += letter;
    }
  }
  return stem;
}

Result<> PrepareFolder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    return CannotSave(folder, error.value());
  }
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    return CannotSave(folder, errno);
  }
  return {};
}

Result<> SaveFile(const std::filesystem::path& path, std::string_view bytes) {
  const std::filesystem::path partial =
      path.parent_path() / fmt::format(".partial-{:x}", std::random_device()());
  Fd file(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) {
    return CannotSave(path, errno);
  }
  if (!WriteAndClose(std::move(file), bytes) || std::rename(partial.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(partial.c_str());
    return CannotSave(path, error);
  }
  return {};
}

Result<> FlushOutput() {
  if (std::fflush(stdout) != 0) {
    return Fail(v1::REASON_INTERNAL, "cannot write to standard output: {}", ErrnoText(errno));
  }
  return {};
}

}  // namespace tensorlease::daemon
