// Sockets that one caller at a time has to itself, so that it reads its own reply. Handing a
// reply over from the connection's thread would cost every request a second wake-up.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "call_limit.h"
#include "frames.h"
#include "socket.h"

namespace tensorlease::internal {

class CallSockets {
 public:
  explicit CallSockets(std::string path) : path_(std::move(path)) {}

  // Makes a unary call, and passes on its last frame. Returns false if no socket was free or no
  // daemon accepted the call, and the Connection must then send it. If it throws, nothing was sent.
  bool Call(Request request, const std::stop_token& cancel, const Handler& handler);

  // Makes no calls until Resume. Those in progress end with their daemon.
  void Suspend();
  void Resume();

  // Fails the calls in progress, and makes no more.
  void Close();

 private:
  Socket* Borrow();
  void GiveBack(Socket* socket);
  v1::Frame Discard(Socket* socket, const Error& cause);

  const std::string path_;
  std::atomic<std::uint64_t> next_call_ = 1;

  std::mutex mutex_;
  std::list<Socket> sockets_;
  std::vector<Socket*> idle_;
  bool can_dial_ = true;
  bool suspended_ = false;
  bool closed_ = false;
};

}  // namespace tensorlease::internal
