#include "upstream/grpc/quiet_cancel.h"

#include <gtest/gtest.h>

#include "../broker/manual_scheduler.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

// The stream is abandoned just after a response. Those of a burst are 2 ms apart.
Duration TimeOfCancel(Duration period, int burst) {
  ManualScheduler scheduler;
  Duration elapsed = 0ms;
  bool cancelled = false;
  QuietCancel quiet(scheduler, [&] { cancelled = true; });
  while (!cancelled && elapsed < 60s) {
    elapsed += 100us;
    scheduler.Advance(100us);
    const Duration phase = elapsed % period;
    if (phase < burst * 2ms && phase % 2ms == 0ms) {
      quiet.NoteResponse();
    }
  }
  return elapsed;
}

TEST(QuietCancel, ASlowStreamIsCancelledWellBetweenTwoResponses) {
  for (const Duration period : {50ms, 100ms, 200ms, 250ms, 500ms, 1000ms}) {
    for (const int burst : {1, 5}) {
      const Duration time = TimeOfCancel(period, burst);
      EXPECT_LE(time, 2s) << period.count();
      EXPECT_GE(time % period, ((burst - 1) * 2ms) + 5ms) << period.count();
      EXPECT_LE(time % period, period - 20ms) << period.count();
    }
  }
}

TEST(QuietCancel, AGenerationIsCancelledJustAfterAResponse) {
  const Duration time = TimeOfCancel(10ms, 1);
  EXPECT_LE(time, 600ms);
  EXPECT_GE(time % 10ms, 1ms);
  EXPECT_LE(time % 10ms, 2ms);
}

TEST(QuietCancel, AStreamThatNeverPausesGetsTenSecondsToEnd) {
  EXPECT_EQ(TimeOfCancel(500us, 1), 10s);
}

}  // namespace
}  // namespace tensorlease::daemon
