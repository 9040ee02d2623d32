#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// The buffer shrinks to this, so that an idle connection does not keep a large allocation.
inline constexpr size_t kMostKeptBytes = size_t{64} << 10;

// Buffers received bytes until they form a whole message. A large message is copied only once,
// piece by piece as it arrives.
class Inbox {
 public:
  void Append(std::string_view bytes);
  std::string_view Unread() const { return std::string_view(buffer_).substr(consumed_); }

  // Reserves room for a message of this size that starts at the unread bytes.
  void MakeRoomFor(size_t size);

  // Both need that many unread bytes.
  void Drop(size_t count);
  std::string Take(size_t count);

 private:
  std::string buffer_;
  size_t consumed_ = 0;
};

}  // namespace tensorlease::daemon
