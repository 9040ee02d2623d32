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
  void Send(v1::InferStreamResponse message, Task more);
  // Runs `then` once the caller has taken every response.
  void WhenTaken(Task then);

 private:
  struct Waiting {
    v1::InferStreamResponse message;
    Charge charge;
  };

  void SendFirst();

  CallPtr call_;
  Account& total_;
  uint64_t bytes_ = 0;
  // The first entry is the one being sent.
  std::deque<Waiting> waiting_;
  Task when_taken_;
};

}  // namespace tensorlease::daemon
