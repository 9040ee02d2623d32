#pragma once

#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace tensorlease::daemon {

// An exclusive lock that a crash cannot leave held. Its file is removed with it.
class LockFile {
 public:
  // `if_held` is the error's message if another process holds it.
  static Result<LockFile> Take(const std::string& path, const std::string& if_held);

  LockFile(LockFile&&) = default;
  LockFile& operator=(LockFile&&) = delete;
  ~LockFile();

 private:
  LockFile(std::string path, Fd file) : path_(std::move(path)), file_(std::move(file)) {}

  std::string path_;
  Fd file_;
};

}  // namespace tensorlease::daemon
