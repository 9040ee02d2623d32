// Connections that one caller at a time has to itself, so that it reads its own reply. Handing a
// reply over from the lane's thread would cost every request a second wake-up.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frames.h"
#include "socket.h"

namespace tensorlease::internal {

class DirectLines {
 public:
  explicit DirectLines(std::string path) : path_(std::move(path)) {}

  // Makes a unary call and returns its last frame. If no line is to be had, nothing is sent and
  // none is returned: the lane must carry the call.
  std::optional<v1::Frame> Call(std::string_view method, const Message& request,
                                const std::stop_token& cancel);

  // Fails the calls in progress, and makes no more.
  void Close();

 private:
  Socket* Borrow();
  void GiveBack(Socket* line);
  v1::Frame Discard(Socket* line, const Error& cause);

  const std::string path_;
  std::atomic<std::uint64_t> next_call_ = 1;

  std::mutex mutex_;
  std::list<Socket> lines_;
  std::vector<Socket*> idle_;
  bool can_dial_ = true;
  bool closed_ = false;
};

}  // namespace tensorlease::internal
