// The end-to-end suite covers the API. Here is what it cannot reach: orders of events that real
// processes seldom produce, and the edges of the arithmetic.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/log.h"
#include "broker/arithmetic.h"
#include "broker/lease/throttle.h"
#include "broker/request/model_queue.h"
#include "broker/session/session.h"
#include "manual_scheduler.h"
#include "simulation.h"

namespace tensorlease::daemon {
namespace {

uint64_t Setting(const char* variable, uint64_t fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : fallback;
}

TEST(Simulation, PromisesHoldInEverySchedule) {
  StartLogging("error");
  const uint64_t first = Setting("TENSORLEASE_FIRST_SEED", 0);
  const uint64_t schedules = Setting("TENSORLEASE_SCHEDULES", 2000);
  uint64_t served = 0;
  for (uint64_t seed = first; seed < first + schedules; ++seed) {
    const SimulationReport report = Simulate({.seed = seed});
    ASSERT_EQ(report.violation, std::nullopt) << "Replay it with TENSORLEASE_FIRST_SEED=" << seed;
    served += report.requests_served;
  }
  EXPECT_GT(served, schedules) << "a broker that refuses everything keeps every promise";
}

TEST(Simulation, NoticesAMissingFence) {
  StartLogging("error");
  bool noticed = false;
  for (uint64_t seed = 0; seed < 2000 && !noticed; ++seed) {
    noticed = Simulate({.seed = seed, .upstream_skips_fences = true}).violation.has_value();
  }
  EXPECT_TRUE(noticed);
}

TEST(Arithmetic, AnOverflowStaysTooLarge) {
  EXPECT_EQ(Add(kTooLarge - 1, 2), kTooLarge);
  EXPECT_EQ(Multiply(uint64_t{1} << 32, uint64_t{1} << 32), kTooLarge);
  EXPECT_EQ(RoundUp(kTooLarge - 3, 64), kTooLarge);
  EXPECT_EQ(RoundUp(128, 64), 128);
  EXPECT_EQ(RoundUp(129, 64), 192);
}

TEST(Arithmetic, NeighboursAndEmptyRangesDoNotOverlap) {
  const ByteRange range = {.offset = 8, .size = 8};
  EXPECT_TRUE(range.Overlaps({15, 1}));
  EXPECT_FALSE(range.Overlaps({16, 1}));
  EXPECT_FALSE(range.Overlaps({0, 8}));
  EXPECT_FALSE(range.Overlaps({10, 0}));
}

TEST(OpenRequests, ANumberStaysBarredHoweverManyFollow) {
  OpenRequests requests;
  for (uint64_t number = 2; number <= 100'000; number += 2) {
    requests.Bar(number);
  }
  EXPECT_EQ(requests.Add(nullptr, 2).error().reason(), v1::REASON_REQUEST_BARRED);
  EXPECT_EQ(requests.Add(nullptr, 100'000).error().reason(), v1::REASON_REQUEST_BARRED);
  EXPECT_TRUE(requests.Add(nullptr, 99'999));
}

TEST(OpenRequests, ListsRequestsWithoutANumberTooAndRefusesOnlyANumberInUse) {
  OpenRequests requests;
  const auto first = requests.Add(nullptr, 0).value();
  EXPECT_TRUE(requests.Add(nullptr, 0));
  const auto numbered = requests.Add(nullptr, 7).value();
  EXPECT_EQ(requests.Add(nullptr, 7).error().reason(), v1::REASON_INVALID_REQUEST);
  EXPECT_EQ(requests.All().size(), 3);

  requests.Remove(first);
  requests.Remove(numbered);
  EXPECT_EQ(requests.All().size(), 1);
  EXPECT_TRUE(requests.Add(nullptr, 7));
}

TEST(ModelQueue, ARequestThatCannotBeAnsweredInTimeGivesWay) {
  using namespace std::chrono_literals;
  ManualScheduler scheduler;
  const ModelConfig settings = {.max_in_flight = 1};
  ModelQueue queue(scheduler);
  std::string admitted;
  const auto join = [&](const char* name, Duration time_left) {
    const auto wake = [&admitted, name] { admitted += name; };
    return queue.Join(Model(), settings, {.deadline = scheduler.Now() + time_left, .wake = wake})
        .value();
  };
  for (int request = 0; request < 50; ++request) {
    const auto ticket = join("", 1h);
    scheduler.Advance(100ms);
    ticket->NoteDone(/*has_reply=*/true);
  }

  auto running = join("", 1h);
  const auto hopeless = join("hopeless ", 50ms);
  auto hopeful = join("hopeful ", 1s);
  running.reset();
  hopeful.reset();
  scheduler.Settle();

  EXPECT_EQ(admitted, "hopeful hopeless ");
}

TEST(ModelQueue, AHigherPriorityGoesFirst) {
  ManualScheduler scheduler;
  const ModelConfig settings = {.max_in_flight = 1};
  ModelQueue queue(scheduler);
  const Model model = {.priority_levels = 3, .default_priority = 2};
  auto running = queue.Join(model, settings, {}).value();
  const auto low = queue.Join(model, settings, {.priority = 3}).value();
  auto usual = queue.Join(model, settings, {}).value();
  auto urgent = queue.Join(model, settings, {.priority = 1}).value();

  running.reset();
  EXPECT_TRUE(urgent->IsAdmitted());
  urgent.reset();
  EXPECT_TRUE(usual->IsAdmitted());
  EXPECT_FALSE(low->IsAdmitted());
}

TEST(ModelQueue, RequestsWithoutACapDoNotStarveOneThatWaits) {
  ManualScheduler scheduler;
  const ModelConfig settings;
  ModelQueue queue(scheduler);
  std::vector<std::unique_ptr<ModelQueue::Ticket>> running(100);
  std::ranges::generate(running, [&] { return queue.Join(Model(), settings, {}).value(); });
  EXPECT_TRUE(running.back()->IsAdmitted());
  const auto waiting = queue.Join(Model(), settings, {.may_expire = true}).value();
  const auto later = queue.Join(Model(), settings, {}).value();

  running.front()->NoteDone(/*has_reply=*/true);
  EXPECT_FALSE(waiting->IsAdmitted());
  later->NoteDone(/*has_reply=*/true);
  EXPECT_TRUE(waiting->IsAdmitted());
}

TEST(ModelQueue, LateRequestsLetFewerAndFewerThroughUntilOneIsAnsweredInTime) {
  using namespace std::chrono_literals;
  constexpr SessionId kLoop{1};
  ManualScheduler scheduler;
  ModelQueue hung(scheduler);
  ModelQueue other(scheduler);
  const auto join = [](ModelQueue& queue, SessionId session) {
    return queue.Join(Model(), {}, {.session = session}).value();
  };
  std::vector<std::unique_ptr<ModelQueue::Ticket>> late;
  for (int tenth = 0; tenth < 600; ++tenth) {
    if (auto ticket = join(hung, kLoop)) {
      late.emplace_back(std::move(ticket))->NoteAbandoned();
    }
    scheduler.Advance(100ms);
    scheduler.Settle();
  }
  // Eight at once, and one each after 1, 3, 7, 15 and 31 s.
  EXPECT_EQ(late.size(), 13);
  EXPECT_NE(join(hung, SessionId{2}), nullptr);
  EXPECT_NE(join(other, kLoop), nullptr);
  EXPECT_EQ(join(hung, kLoop), nullptr);
  hung.Forgive(kLoop);
  EXPECT_NE(join(hung, kLoop), nullptr);
}

TEST(Throttle, LeavesTheOtherWorkersFree) {
  ManualScheduler scheduler;
  Throttle throttle(scheduler, 2);
  int finished = 0;
  for (int job = 0; job < 5; ++job) {
    throttle.RunOnWorker([] {}, [&] { ++finished; });
  }
  EXPECT_EQ(scheduler.events.size(), 2);
  scheduler.Settle();
  EXPECT_EQ(finished, 5);
}

}  // namespace
}  // namespace tensorlease::daemon
