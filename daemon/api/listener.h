#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "base/lock_file.h"
#include "base/loop.h"

namespace tensorlease::daemon {

// Makes the socket's folder if need be, and takes the lock that makes the path this daemon's.
Result<LockFile> ClaimSocket(const std::string& path);

struct ListeningSocket {
  std::string path;
  Fd descriptor;
  // If not, it is systemd's, and connections wait in it while no daemon runs.
  bool is_ours = false;
};

// Makes a Unix socket that is open to its owner and group. Replaces one that a crash left.
Result<ListeningSocket> BindSocket(const std::string& path, std::optional<uint32_t> group);

// Accepts connections. If the socket is ours, its file is removed with the listener.
class Listener {
 public:
  // `accepted` gets non-blocking connections.
  Listener(Loop& loop, ListeningSocket socket, Function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  void Accept();
  void TurnAway();

  Loop& loop_;
  ListeningSocket socket_;
  Function<void(Fd)> accepted_;
  std::unique_ptr<Watch> watch_;
  Timer pause_;
};

}  // namespace tensorlease::daemon
