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

class ListeningSocket {
 public:
  // Our socket's file is removed with it. In systemd's, connections wait while no daemon runs.
  enum class Owner : uint8_t { kDaemon, kSystemd };

  ListeningSocket(std::string path, Fd descriptor, Owner owner)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), owner_(owner) {}
  ListeningSocket(ListeningSocket&&) = default;
  ~ListeningSocket();

  const std::string& Path() const { return path_; }
  int Descriptor() const { return descriptor_.Get(); }

 private:
  std::string path_;
  Fd descriptor_;
  Owner owner_;
};

// Makes a Unix socket that is open to its owner and group. Replaces one that a crash left.
Result<ListeningSocket> BindSocket(const std::string& path, std::optional<uint32_t> group);

// Accepts connections.
class Listener {
 public:
  // `accepted` gets non-blocking connections.
  Listener(Loop& loop, ListeningSocket socket, Function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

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
