// Picks the moment at which to cancel a stream that no one reads any more.
//
// Triton can crash if a cancellation reaches it while it writes a response. So the stream is read
// on, and a quick one ends by itself. For a longer one, the latest gaps between responses show a
// quiet span: a range of times after a response in which the next one has never come. A model that
// answers every 10 ms is quiet from 0 to 10 ms, and one that sends bursts is quiet between them.
// The stream is cancelled early in that span.
//
// Some streams neither end nor pause. They must stop too, so ever shorter spans will do as time
// passes, and in the end none is needed. That is not safe, which is why it comes so late.
#pragma once

#include <deque>

#include "base/scheduler.h"

namespace tensorlease::daemon {

class QuietCancel {
 public:
  // `cancel` runs once, unless this is destroyed first.
  QuietCancel(Scheduler& scheduler, Task cancel);

  void NoteResponse();

 private:
  // Both times count from the last response. If it is too late, this waits for a long silence.
  void CancelBetween(Duration earliest, Duration latest);
  void CancelAfter(Duration delay);

  Scheduler& scheduler_;
  Task cancel_;
  TimePoint abandoned_;
  std::optional<TimePoint> last_response_;
  std::deque<Duration> gaps_;
  Timer timer_;
};

}  // namespace tensorlease::daemon
