// The steps of a sequence share one stream from Triton, and their caller may read them one after
// another. So a step's responses wait here, within a bound, rather than hold up the other steps'.
#pragma once

#include <deque>
#include <memory>

#include "api/transport/call.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {

class ReadAhead : public std::enable_shared_from_this<ReadAhead> {
 public:
  // `total` counts what waits for all calls.
  ReadAhead(CallPtr call, Account& total) : call_(std::move(call)), total_(total) {}

  // `more` runs at once, or beyond the bound when the caller has caught up.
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
  // The first is with the call.
  std::deque<Waiting> waiting_;
  Task when_taken_;
};

}  // namespace tensorlease::daemon
