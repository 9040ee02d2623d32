#pragma once

#include <memory>
#include <optional>
#include <string>

#include "api/transport/brief_connections.h"
#include "base/fd.h"
#include "base/lock_file.h"
#include "base/loop.h"

namespace tensorlease::daemon {

// Makes the socket's folder if need be, and takes the lock that makes the path this daemon's.
Result<LockFile> ClaimSocket(const std::string& path);

class ListeningSocket {
 public:
  // One of systemd's. Connections wait in it while no daemon runs.
  ListeningSocket(std::string path, Fd descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}
  // Makes one that is open to its owner and group, in place of any that a crash left. Its file is
  // removed with it.
  static Result<ListeningSocket> Bind(const std::string& path, std::optional<uint32_t> group);

  ListeningSocket(ListeningSocket&&) = default;
  ListeningSocket& operator=(ListeningSocket&&) = default;
  ~ListeningSocket();

  const std::string& Path() const { return path_; }
  int Descriptor() const { return descriptor_.Get(); }

  // A new one like it, if the daemon made this one, its file was deleted, and it can make another.
  std::optional<ListeningSocket> Replacement() const;

 private:
  std::string path_;
  Fd descriptor_;
  // Both are set only if the daemon made it. The descriptor tells its file from a later one.
  Fd file_;
  std::optional<uint32_t> group_;
};

// Accepts connections, and puts its socket back if that is deleted.
class Listener {
 public:
  // `accepted` gets non-blocking connections.
  Listener(Loop& loop, ListeningSocket socket, Function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

 private:
  void WatchSocket();
  void CheckSocketLater();
  void Accept();

  Loop& loop_;
  ListeningSocket socket_;
  Function<void(Fd)> accepted_;
  BriefConnections brief_;
  std::unique_ptr<Watch> watch_;
  Timer pause_;
  Timer next_check_;
};

}  // namespace tensorlease::daemon
