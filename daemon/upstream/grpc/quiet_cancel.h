// Picks the moment at which to cancel a stream that no one reads any more.
//
// Triton crashes if a cancellation reaches it just as it starts to write a response. So the stream
// is first read on for a while, and a short one ends by itself. If it goes on, there are two cases:
//
// - Its responses are all far apart, or the last two were very far. It is cancelled just after one.
// - Some are not. Then it is no longer read, so that its window fills and Triton's write waits.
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
  // Both times count from the last response.
  void CancelInGap(Duration earliest, Duration latest);
  void CancelBehindFullWindow(TimePoint now);
  void CancelAfter(Duration delay);
  void Cancel();

  Scheduler& scheduler_;
  size_t window_bytes_;
  Task cancel_;
  // Of the responses since the stream was abandoned.
  std::optional<TimePoint> first_response_;
  TimePoint last_response_;
  size_t bytes_ = 0;
  int long_gaps_in_a_row_ = 0;
  bool had_short_gap_ = false;
  bool filling_window_ = false;
  Timer timer_;
};

}  // namespace tensorlease::daemon
