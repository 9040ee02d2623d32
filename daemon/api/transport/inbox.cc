#include "api/transport/inbox.h"

#include <utility>

#include "base/fd.h"

namespace tensorlease::daemon {

void Inbox::Append(std::string_view bytes) {
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += bytes;
}

void Inbox::MakeRoomFor(size_t size) {
  if (size > kLargeMessageBytes) {
    buffer_.erase(0, std::exchange(consumed_, 0));
    // Reserving touches no pages. Leave room for a last read that includes part of the next
    // message.
    buffer_.reserve(size + kReadBytes);
  }
}

void Inbox::Drop(size_t count) {
  consumed_ += count;
  if (consumed_ == buffer_.size() && buffer_.capacity() > kMostKeptBytes) {
    std::string().swap(buffer_);
    consumed_ = 0;
  }
}

std::string Inbox::Take(size_t count) {
  if (consumed_ == 0 && count > kLargeMessageBytes) {
    std::string message = std::exchange(buffer_, buffer_.substr(count));
    message.resize(count);
    return message;
  }
  std::string message(Unread().substr(0, count));
  Drop(count);
  return message;
}

}  // namespace tensorlease::daemon
