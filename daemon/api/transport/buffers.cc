#include "api/transport/buffers.h"

#include <algorithm>
#include <boost/endian/conversion.hpp>

#include "base/fd.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

void Inbox::Append(std::string_view bytes) {
  const size_t skipped = std::min(to_skip_, bytes.size());
  to_skip_ -= skipped;
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += bytes.substr(skipped);
}

void Inbox::Clear() {
  std::string().swap(buffer_);
  consumed_ = 0;
  next_.reset();
}

std::optional<Inbox::Prefix> Inbox::Next() {
  if (!next_ && buffer_.size() - consumed_ >= framing_) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&buffer_[consumed_]);
    if (framing_ == kLane) {
      next_ = {.length = boost::endian::load_little_u32(bytes)};
    } else {
      next_ = {.length = boost::endian::load_big_u32(&bytes[1]), .compressed = bytes[0] != 0};
    }
    consumed_ += framing_;
  }
  return next_;
}

void Inbox::MakeRoom() {
  if (next_->length > kLargeMessageBytes) {
    buffer_.erase(0, std::exchange(consumed_, 0));
    // Reserving touches no pages. The last read may include part of the next message.
    buffer_.reserve(next_->length + kReadBytes);
  }
}

void Inbox::Drop() {
  to_skip_ = Missing();
  consumed_ += Arrived().size();
  next_.reset();
  if (IsEmpty() && buffer_.capacity() > kMostKeptBytes) {
    Clear();
  }
}

std::string Inbox::Take() {
  if (const size_t length = next_->length; consumed_ == 0 && length > kLargeMessageBytes) {
    std::string message = std::exchange(buffer_, buffer_.substr(length));
    message.resize(length);
    next_.reset();
    return message;
  }
  std::string message(Arrived());
  Drop();
  return message;
}

void Outbox::Append(Outgoing message) {
  size_ += message.bytes.size();
  const bool has_room = !queue_.empty() && queue_.back().bytes.size() < kMostKeptBytes;
  if (has_room && message.bytes.size() <= kCallBytes && message.taken == nullptr) {
    queue_.back().bytes += message.bytes;
  } else {
    queue_.push_back(std::move(message));
  }
}

void Outbox::Drop(Scheduler& scheduler, size_t count) {
  size_ -= count;
  sent_ += count;
  if (Outgoing& first = queue_.front(); sent_ == first.bytes.size()) {
    scheduler.Discard(std::exchange(sent_, 0), std::move(first.bytes));
    if (first.taken != nullptr) {
      scheduler.Soon(std::move(first.taken));
    }
    queue_.pop_front();
  }
}

}  // namespace tensorlease::daemon
