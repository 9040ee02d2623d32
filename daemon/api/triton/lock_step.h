// Notices a stream whose caller waits for each answer before it sends the next request. There is no
// order to keep then, so its requests may go over HTTP, which answers sooner.
//
// If such a caller does send early, that one request waits for the one before it, which it could
// otherwise overtake. From then on the stream's requests all go on a stream.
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
  // In a row, each to a request that was alone.
  int quick_answers_ = 0;
  bool has_sent_early_ = false;
  TimePoint sent_;
  Function<void(bool)> held_;
  Timer release_;
};

}  // namespace tensorlease::daemon
