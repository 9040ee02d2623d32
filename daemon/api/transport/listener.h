#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/lock_file.h"
#include "base/loop.h"

namespace tensorlease::daemon {

// Creates the socket's folder if needed, and takes the lock that reserves the path for this daemon.
Result<LockFile> ClaimSocket(const std::string& path);

class ListeningSocket {
 public:
  // Wraps a socket from systemd, in which connections queue while no daemon runs.
  ListeningSocket(std::string path, Fd descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}
  // Creates a socket that its owner and group can use, replacing any that a crash left. The
  // destructor removes its file.
  static Result<ListeningSocket> Bind(const std::string& path, std::optional<uint32_t> group);

  ListeningSocket(ListeningSocket&&) = default;
  ListeningSocket& operator=(ListeningSocket&&) = default;
  ~ListeningSocket();

 private:
  friend class Listener;

  std::string path_;
  Fd descriptor_;
  // Both are set only if the daemon created the socket. `file_` shows whether its file was
  // replaced.
  Fd file_;
  std::optional<uint32_t> group_;
};

// Accepts connections, and puts its socket back if that is deleted.
class Listener : Immovable {
 public:
  // `accepted` gets non-blocking connections.
  Listener(Loop& loop, ListeningSocket socket, Function<void(Fd)> accepted);

 private:
  void WatchSocket();
  void CheckSocketLater();
  void Accept();

  Loop& loop_;
  ListeningSocket socket_;
  Function<void(Fd)> accepted_;
  std::unique_ptr<Watch> watch_;
  Timer pause_;
  Timer next_check_;
};

}  // namespace tensorlease::daemon
