// Picks a safe moment to cancel an abandoned stream.
//
// Triton can crash if a cancellation arrives while it is writing a response. So we keep reading,
// and a short stream ends by itself. For a longer one, we use the recent gaps between responses to
// find a quiet span: a range of times after a response in which the next one has never arrived. A
// model that answers every 10 ms is quiet from 0 to 10 ms, and one that sends bursts is quiet
// between them. We cancel early in that span.
//
// Some streams neither end nor pause. They must stop too, so we accept shorter spans as time
// passes, and finally cancel without one. That can crash Triton, which is why it is the last
// resort.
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
  void CancelAfterSilence();

  Scheduler& scheduler_;
  Task cancel_;
  TimePoint abandoned_;
  std::optional<TimePoint> last_response_;
  std::deque<Duration> gaps_;
  Timer timer_;
};

}  // namespace tensorlease::daemon
