// An exclusive lock that is released even by a crash. The destructor removes its file.
//
// In a folder that anyone may write to, such as /dev/shm, another user can take any predictable
// name. So there the lock excludes only processes of our own user. If its name is taken it gets a
// random suffix, and each process looks for other lock files after it has created its own.
#pragma once

#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace tensorlease::daemon {

class LockFile {
 public:
  // `if_held` is the error's message if another process holds it.
  static Result<LockFile> Take(const std::string& path, const std::string& if_held);

  LockFile(LockFile&&) = default;
  LockFile& operator=(LockFile&&) = delete;
  ~LockFile();

  // Takes the lock anew if its file was deleted. Fails if another process was quicker.
  Result<> Restore();

  // Whether a process of another user holds the same lock, or that cannot be ruled out.
  bool MayBeHeldByAnotherUser() const;

 private:
  LockFile(std::string path, std::string if_held)
      : path_(std::move(path)), if_held_(std::move(if_held)) {}

  Result<> Acquire();
  // On failure, errno says why.
  bool Create(const std::string& path);
  void Remove();

  std::string path_;
  std::string if_held_;
  // `path_`, or that with a suffix.
  std::string file_path_;
  Fd file_;
};

}  // namespace tensorlease::daemon
