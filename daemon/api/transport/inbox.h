#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// An idle connection must not keep the room that its largest message needed.
inline constexpr size_t kMostKeptBytes = size_t{64} << 10;

// Bytes that have arrived, until they make a whole message. A large one is copied only on its way
// in, a piece at a time.
class Inbox {
 public:
  void Append(std::string_view bytes);
  std::string_view Unread() const { return std::string_view(buffer_).substr(consumed_); }

  // The unread bytes begin a message of this size.
  void MakeRoomFor(size_t size);

  // Both need that many unread bytes.
  void Drop(size_t count);
  std::string Take(size_t count);

 private:
  std::string buffer_;
  size_t consumed_ = 0;
};

}  // namespace tensorlease::daemon
