#include "upstream/grpc/quiet_cancel.h"

#include <gtest/gtest.h>

#include "../broker/manual_scheduler.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

TEST(QuietCancel, ASlowStreamIsCancelledWellBetweenTwoResponses) {
  for (const Duration period : {100ms, 200ms, 250ms, 500ms, 1000ms}) {
    for (const int burst : {1, 5}) {
      ManualScheduler scheduler;
      Duration elapsed = 0ms;
      std::optional<Duration> cancelled;
      QuietCancel quiet(scheduler, 4096, [&] { cancelled = elapsed; });
      // It was abandoned just after a response. Those of a burst are 2 ms apart.
      while (!cancelled && elapsed < 4s) {
        elapsed += 1ms;
        scheduler.Advance(1ms);
        const Duration phase = elapsed % period;
        if (quiet.MayRead() && phase < burst * 2ms && phase % 2ms == 0ms) {
          quiet.NoteResponse(100);
        }
        if (!quiet.MayRead()) {
          EXPECT_GT(burst, 1) << period.count();
          break;
        }
      }
      if (quiet.MayRead()) {
        const Duration phase = cancelled.value_or(0ms) % period;
        EXPECT_GE(phase, burst * 2ms + 5ms) << period.count();
        EXPECT_LE(phase, period - 20ms) << period.count();
      }
    }
  }
}

}  // namespace
}  // namespace tensorlease::daemon
