// The bytes on their way in and out, for both framings.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "base/scheduler.h"
#include "broker/request/reply_pacer.h"

namespace tensorlease::daemon {

// A buffer shrinks to this, so that an idle connection does not keep a large allocation.
inline constexpr size_t kMostKeptBytes = size_t{64} << 10;

// Cuts a stream of bytes into messages, each of which follows a prefix with its length. A large
// message is copied only once, piece by piece as it arrives.
class Inbox {
 public:
  // Each value is the size of the prefix.
  enum Framing : uint8_t { kLane = 4, kGrpc = 5 };
  struct Prefix {
    uint32_t length = 0;
    bool compressed = false;
  };

  explicit Inbox(Framing framing) : framing_(framing) {}

  void Append(std::string_view bytes);
  bool IsEmpty() const { return !next_ && consumed_ == buffer_.size(); }
  void Clear();

  // Returns the next message's prefix, once that has arrived. The rest are about that message.
  std::optional<Prefix> Next();
  std::string_view Arrived() const {
    return std::string_view(buffer_).substr(consumed_, next_->length);
  }
  size_t Missing() const { return next_->length - Arrived().size(); }
  void MakeRoom();
  // Discards it, with any part that has yet to arrive.
  void Drop();
  // It must be whole.
  std::string Take();

 private:
  Framing framing_;
  std::string buffer_;
  size_t consumed_ = 0;
  std::optional<Prefix> next_;
  size_t to_skip_ = 0;
};

// A serialised message, with its prefix.
struct Outgoing {
  std::string bytes;
  // Counts it against its connection until it has been sent.
  ReplyPacer::UnreadReply unread;
  // Runs later, when the client is ready for the next message of a stream. It may be null.
  Task taken;
};

// Messages that wait to be sent. Small ones are joined, so that they go out together. A large one
// is never copied.
class Outbox {
 public:
  void Append(Outgoing message);

  size_t Size() const { return size_; }
  // Returns the next contiguous bytes to send. There must be some, and more may follow them.
  std::string_view Front() const { return std::string_view(queue_.front().bytes).substr(sent_); }
  // `count` must not exceed the size of Front.
  void Drop(Scheduler& scheduler, size_t count);

 private:
  std::list<Outgoing> queue_;
  // How much of the first message has been sent.
  size_t sent_ = 0;
  size_t size_ = 0;
};

}  // namespace tensorlease::daemon
