// The calls of a lane that have not had their last frame, and which of them a daemon may have had.
#pragma once

#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "deadline.h"
#include "frames.h"

namespace tensorlease::internal {

// Gets each frame of a call, and always a last one. It must neither block nor throw.
using Handler = std::function<void(v1::Frame&)>;

// What becomes of a call when its daemon goes.
enum class Delivery : std::uint8_t {
  kAtMostOnce,   // It fails if the daemon may have had it. Else it waits a while for the next.
  kAtLeastOnce,  // It does no harm twice, so it goes to each daemon until one answers.
  kNowOrNever,   // It fails.
};

struct Call {
  Request request;
  // Null if nobody wants its frames.
  std::shared_ptr<Handler> handler;
  Delivery delivery = Delivery::kAtMostOnce;
  // Where its bytes end among all those of the connection. None while it waits for a daemon.
  std::optional<std::uint64_t> sent_up_to{};
  // When it stops waiting for one.
  Deadline patience{};
  bool cancelled = false;
  bool heard_from = false;
};

// By number, which is the order that they must reach a daemon in.
using Backlog = std::map<std::uint64_t, Call>;

// Visits the calls in order, and drops those for which `visit` says true. It may change the rest.
inline void Sift(Backlog& calls, const std::function<bool(std::uint64_t, Call&)>& visit) {
  for (auto call = calls.begin(); call != calls.end();) {
    call = visit(call->first, call->second) ? calls.erase(call) : std::next(call);
  }
}

// Calls that were taken out of a backlog, to be told so once no lock is held.
class Failures {
 public:
  void Add(Call& call, v1::Frame last) {
    if (call.handler) {
      failures_.push_back({.handler = std::move(call.handler), .last = std::move(last)});
    }
  }

  void Tell() {
    for (Failure& failure : failures_) {
      (*failure.handler)(failure.last);
    }
    failures_.clear();
  }

 private:
  struct Failure {
    std::shared_ptr<Handler> handler;
    v1::Frame last;
  };

  std::vector<Failure> failures_;
};

}  // namespace tensorlease::internal
