// One connection to the daemon's lane, and its framing.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "deadline.h"
#include "fork.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::internal {

// A frame with its length in front. Throws if it is larger than the daemon accepts.
std::string Encode(const v1::Frame& frame);

// Nothing blocks unless it says so, and nothing raises SIGPIPE. One thread may send while another
// receives.
class Socket {
 public:
  // `path` is that of the daemon's socket, beside which the lane's lies.
  explicit Socket(const std::string& path);

  int descriptor() const { return descriptor_.number(); }

  // How many bytes the socket took. None if the daemon is gone.
  std::optional<std::size_t> Send(std::string_view bytes);
  // Takes in what has arrived. False if the daemon is gone.
  bool Receive();
  // The next whole frame that was received. One that is malformed reads as an error for call 0.
  std::optional<v1::Frame> TakeFrame();

  // Blocks until one of poll()'s `events`, the deadline or a signal.
  void Await(short events, Deadline until) const;

  // Whether the daemon is known to have gone without reading all that was sent.
  bool left_unread() const { return left_unread_; }

  // Ends the connection, and wakes any thread that waits on it.
  void Shutdown();

 private:
  std::size_t NextFrameSize() const;

  Descriptor descriptor_;
  // The bytes from `begin_` to `end_` were received and not yet taken.
  std::vector<char> inbox_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  bool left_unread_ = false;
};

}  // namespace tensorlease::internal
