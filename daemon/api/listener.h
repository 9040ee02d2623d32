#pragma once

#include <memory>
#include <string>

#include "base/fd.h"
#include "base/lock_file.h"
#include "base/loop.h"

namespace tensorlease::daemon {

// Makes the socket's folder if need be, and takes the lock that makes the path this daemon's.
Result<LockFile> ClaimSocket(const std::string& path);

// A Unix socket that is open to its owner and group. Its file is removed with it.
class Listener {
 public:
  // Replaces a socket that a crash left. `accepted` gets non-blocking connections.
  static Result<std::unique_ptr<Listener>> Open(Loop& loop, const std::string& path,
                                                Function<void(Fd)> accepted);

  Listener(Loop& loop, std::string path, Fd socket, Function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  void Accept();
  void TurnAway();

  Loop& loop_;
  std::string path_;
  Fd socket_;
  Function<void(Fd)> accepted_;
  std::unique_ptr<Watch> watch_;
  Timer pause_;
};

}  // namespace tensorlease::daemon
