// Detects a stream whose client waits for each response before it sends the next request. Order
// cannot be lost then, so its requests may go over HTTP, which is faster.
//
// If that client does send early, the request waits for the previous one so as not to overtake it.
// From then on, all of the stream's requests go to Triton on a stream.
#pragma once

#include "base/scheduler.h"

namespace tensorlease::daemon {

class LockStep {
 public:
  explicit LockStep(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Runs `submit` now or later, and tells it whether the request may go over HTTP.
  void Admit(Function<void(bool)> submit);
  // The latest request cannot go over HTTP, so the next has no reason to wait for it.
  void Reset() { quick_answers_ = 0; }
  void NoteAnswer();

 private:
  bool IsSteady() const;
  void ReleaseAfter(Duration delay);

  Scheduler& scheduler_;
  int unanswered_ = 0;
  // The number of consecutive fast responses to requests that did not overlap.
  int quick_answers_ = 0;
  bool has_sent_early_ = false;
  TimePoint sent_;
  Function<void(bool)> held_;
  Timer release_;
};

}  // namespace tensorlease::daemon
