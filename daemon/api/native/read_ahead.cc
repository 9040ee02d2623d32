#include "api/native/read_ahead.h"

namespace tensorlease::daemon {

void ReadAhead::Send(v1::InferStreamResponse message, Task more) {
  constexpr uint64_t kMostForCall = uint64_t{8} << 20;
  constexpr uint64_t kMostInAll = uint64_t{128} << 20;
  constexpr uint64_t kOverhead = 512;
  const uint64_t size = message.ByteSizeLong() + kOverhead;
  bytes_ += size;
  waiting_.push_back({.message = std::move(message), .charge = Charge(total_, size)});
  if (waiting_.size() == 1) {
    SendFirst();
  }
  const bool has_room = bytes_ <= kMostForCall && total_.Used() <= kMostInAll;
  has_room ? more() : WhenTaken(std::move(more));
}

void ReadAhead::WhenTaken(Task then) {
  if (waiting_.empty()) {
    then();
  } else {
    when_taken_ = std::move(then);
  }
}

void ReadAhead::SendFirst() {
  call_->Send(std::move(waiting_.front().message), [self = shared_from_this()] {
    self->bytes_ -= self->waiting_.front().charge.Amount();
    self->waiting_.pop_front();
    if (!self->waiting_.empty()) {
      self->SendFirst();
    } else if (self->when_taken_) {
      std::exchange(self->when_taken_, nullptr)();
    }
  });
}

}  // namespace tensorlease::daemon
