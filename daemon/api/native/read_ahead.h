// Buffers the responses to one step of a sequence, up to a limit. All steps share one stream from
// Triton, so a step whose responses are not being read would otherwise block the others.
#pragma once

#include <deque>
#include <memory>

#include "api/transport/call.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {

class ReadAhead : public std::enable_shared_from_this<ReadAhead> {
 public:
  // `total` counts the buffered bytes of all calls.
  ReadAhead(CallPtr call, Account& total) : call_(std::move(call)), total_(total) {}

  // `more` runs at once or, if the buffer is full, when the caller has caught up.
  void Send(v1::InferStreamResponse message, Task more) {
    constexpr uint64_t kMostForCall = uint64_t{8} << 20;
    constexpr uint64_t kMostInAll = uint64_t{128} << 20;
    constexpr uint64_t kOverhead = 512;
    const uint64_t size = message.ByteSizeLong() + kOverhead;
    bytes_ += size;
    waiting_.emplace_back(std::move(message), Charge(total_, size));
    if (waiting_.size() == 1) {
      SendFirst();
    }
    const bool has_room = bytes_ <= kMostForCall && total_.Used() <= kMostInAll;
    has_room ? more() : WhenTaken(std::move(more));
  }

  // Runs `then` once the caller has taken every response.
  void WhenTaken(Task then) {
    if (waiting_.empty()) {
      then();
    } else {
      when_taken_ = std::move(then);
    }
  }

 private:
  void SendFirst() {
    call_->Send(std::move(waiting_.front().first), [this, self = shared_from_this()] {
      bytes_ -= waiting_.front().second.Amount();
      waiting_.pop_front();
      if (!waiting_.empty()) {
        SendFirst();
      } else if (when_taken_) {
        std::exchange(when_taken_, nullptr)();
      }
    });
  }

  CallPtr call_;
  Account& total_;
  uint64_t bytes_ = 0;
  // The first entry is the one being sent.
  std::deque<std::pair<v1::InferStreamResponse, Charge>> waiting_;
  Task when_taken_;
};

}  // namespace tensorlease::daemon
