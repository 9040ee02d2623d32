// Picks the moment at which to cancel a stream that no one reads any more.
//
// Triton crashes if a cancellation reaches it just as it starts to write a response. So the stream
// is first read on for a while, and a short one ends by itself. If it goes on, there are two cases:
//
// - Its responses are far apart. It is cancelled in a gap, soon after a response.
// - They are not. Then it is no longer read, so that its window fills and Triton's write waits.
//   Triton only queues further responses, and the stream is cancelled in that state.
#pragma once

#include <cstddef>

#include "base/scheduler.h"

namespace tensorlease::daemon {

class QuietCancel {
 public:
  // `cancel` runs once, unless this is destroyed first.
  QuietCancel(Scheduler& scheduler, size_t window_bytes, Task cancel);

  void NoteResponse(size_t bytes);
  bool MayRead() const { return !filling_window_; }

 private:
  // What came in one period of watching.
  struct Period {
    int responses = 0;
    size_t bytes = 0;
    Duration longest_gap{0};
  };

  void EndPeriod();
  void AwaitGap();
  void AwaitLongSilence();
  void Cancel();

  Scheduler& scheduler_;
  size_t window_bytes_;
  Task cancel_;
  TimePoint last_response_;
  Period period_;
  // Set once a whole period has passed.
  std::optional<Period> last_period_;
  bool filling_window_ = false;
  Timer period_timer_;
  Timer cancel_timer_;
};

}  // namespace tensorlease::daemon
