#include <gtest/gtest.h>

#include "broker/events.h"
#include "broker/request/model_stats.h"
#include "manual_scheduler.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

v1::GetStatusResponse ReportOf(const ModelStats& stats, TimePoint now) {
  v1::GetStatusResponse status;
  stats.Report({}, now, status);
  return status;
}

TEST(ModelStats, RecentFiguresFadeAndTotalsStay) {
  ModelStats stats;
  const TimePoint start;
  for (int index = 0; index < 100; ++index) {
    stats.Of("m", true).AddReply(40us, index < 98 ? 3ms : 700ms, /*failed=*/index == 0,
                                 start + (index * 50ms));
  }
  const v1::ModelStatus busy = ReportOf(stats, start + 5s).models(0);
  EXPECT_DOUBLE_EQ(busy.requests_per_second(), 20);
  EXPECT_NEAR(busy.daemon_time().p50_us(), 40, 4);
  EXPECT_NEAR(busy.upstream_time().p50_us(), 3'000, 300);
  EXPECT_NEAR(busy.upstream_time().p99_us(), 700'000, 70'000);

  const v1::ModelStatus idle = ReportOf(stats, start + 21s).models(0);
  EXPECT_EQ(idle.requests_per_second(), 0);
  EXPECT_EQ(idle.upstream_time().p50_us(), 0);
  EXPECT_EQ(idle.requests(), 100);
  EXPECT_EQ(idle.failures(), 1);
  EXPECT_EQ(idle.daemon_time().total_us(), 4'000);
  for (const v1::LatencyBucket& bucket : idle.daemon_time().buckets()) {
    EXPECT_EQ(bucket.count(), bucket.below_us() > 40 ? 100 : 0);
  }
}

TEST(ModelStats, ModelsBeyondTheBoundAreCountedTogether) {
  ModelStats stats;
  for (int index = 0; index < 300; ++index) {
    stats.Of(std::to_string(index), true).AddReply({}, {}, /*failed=*/false, TimePoint());
  }
  const v1::GetStatusResponse status = ReportOf(stats, TimePoint());
  EXPECT_EQ(status.models_size(), 257);
  EXPECT_EQ(status.models(0).name(), "");
  EXPECT_EQ(status.models(0).requests(), 44);
}

TEST(Latencies, PercentilesAreWithinATenthAtEveryScale) {
  for (int64_t micros = 1; micros < 3'600'000'000; micros += (micros / 7) + 1) {
    Latencies latencies;
    latencies.Add(Duration(micros), TimePoint());
    v1::Latency report;
    latencies.Report(TimePoint(), report);
    EXPECT_NEAR(report.p50_us(), micros, micros / 10.0);
  }
}

void AddError(Traffic& traffic, Ending ending, TimePoint time) {
  Traffic::LastFailure failure = {.time = time, .uid = 1000};
  failure.request.set_reason(v1::REASON_TIMEOUT);
  failure.request.set_message("private");
  traffic.Add(ending, time, failure);
}

TEST(Traffic, ARunOfSlowFailuresCountsForAMinuteOrUntilAnAnswer) {
  Traffic traffic;
  TimePoint now;
  for (int index = 0; index < 3; ++index) {
    EXPECT_FALSE(traffic.Report({}, now).failing());
    AddError(traffic, Ending::kTimedOut, now += 30s);
    AddError(traffic, Ending::kCancelled, now);
  }
  EXPECT_TRUE(traffic.Report({}, now + 59s).failing());
  EXPECT_FALSE(traffic.Report({}, now + 61s).failing());
  traffic.Add(Ending::kAnswered, now);
  EXPECT_FALSE(traffic.Report({}, now).failing());
}

TEST(Traffic, ScatteredFailuresCountFromOneInTwentyUntilTheyAreOld) {
  Traffic traffic;
  const TimePoint now;
  for (int index = 0; index < 60; ++index) {
    index % 20 == 0 ? AddError(traffic, Ending::kShed, now) : traffic.Add(Ending::kAnswered, now);
  }
  EXPECT_TRUE(traffic.Report({}, now + 19s).failing());
  EXPECT_FALSE(traffic.Report({}, now + 21s).failing());
  EXPECT_EQ(traffic.Report({}, now + 21s).total().shed(), 3);
  traffic.Add(Ending::kAnswered, now);
  EXPECT_FALSE(traffic.Report({}, now).failing());
}

TEST(Traffic, AnotherUserSeesTheReasonOfAFailureButNotItsWords) {
  Traffic traffic;
  AddError(traffic, Ending::kTimedOut, TimePoint());
  EXPECT_EQ(traffic.Report({.uid = 1000}, {}).last_failure().message(), "private");
  EXPECT_EQ(traffic.Report({.uid = 1001}, {}).last_failure().message(), "");
  EXPECT_EQ(traffic.Report({.uid = 1001}, {}).last_failure().reason(), v1::REASON_TIMEOUT);
}

TEST(Events, AUserSeesOnlyItsOwnSessionsAndRepeatsPushNothingOut) {
  ManualScheduler scheduler;
  Events events(scheduler);
  events.Add("Triton is back");
  scheduler.Advance(2s);
  const Session session = {{.caller = {.uid = 1000}, .name = "cam"}, SessionId{1}};
  for (int repeat = 0; repeat < 100; ++repeat) {
    events.Add("was refused", &session);
  }

  v1::GetStatusResponse own;
  events.Report({.uid = 1000}, 10'000, own);
  ASSERT_EQ(own.events_size(), 2);
  EXPECT_EQ(own.events(0).text(), "cam was refused");
  EXPECT_EQ(own.events(1).unix_time_ms(), 8'000);

  v1::GetStatusResponse others;
  events.Report({.uid = 1001}, 10'000, others);
  ASSERT_EQ(others.events_size(), 1);
  EXPECT_EQ(others.events(0).text(), "Triton is back");
}

}  // namespace
}  // namespace tensorlease::daemon
