// The end-to-end suite covers the API. Here is what it cannot reach: orders of events that real
// processes seldom produce, and the edges of the arithmetic.
#include <gtest/gtest.h>

#include <cstdlib>

#include "base/log.h"
#include "broker/arithmetic.h"
#include "broker/layout.h"
#include "broker/model_queues.h"
#include "broker/session.h"
#include "broker/tensor_size.h"
#include "broker/throttle.h"
#include "fake_memory.h"
#include "manual_scheduler.h"
#include "models.h"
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

TEST(Layout, TensorsAreAlignedForTheirMemory) {
  const Model model = ModelFromText(R"(
      max_batch_size: 4
      inputs { name: "a" datatype: DATA_TYPE_UINT8 shape: [-1, 5] }
      inputs { name: "b" datatype: DATA_TYPE_UINT8 shape: [-1, 5] }
      outputs { name: "c" datatype: DATA_TYPE_FP32 shape: [-1, 1] }
      outputs { name: "d" datatype: DATA_TYPE_FP32 shape: [-1, 1] })");
  const auto spec = FromText<v1::LayoutSpec>(R"(
      tensors { name: "a" shape: [3, 5] placement { memory: MEMORY_KIND_CUDA } }
      tensors { name: "b" placement { memory: MEMORY_KIND_CUDA } })");

  const v1::Layout layout = PlanLayout(spec, model).value();

  EXPECT_EQ(layout.inputs(1).slice().offset(), 256);
  EXPECT_EQ(layout.parts(0).byte_size(), 256 + 15);
  EXPECT_EQ(layout.outputs(1).part(), 1);
  EXPECT_EQ(layout.outputs(1).slice().offset(), 64);
  EXPECT_EQ(layout.parts(1).byte_size(), 64 + 12);
}

TEST(Strings, PrefixesAreFoundAcrossReadWindows) {
  std::string packed;
  constexpr uint32_t kCount = 500;
  for (uint32_t length = 0; length < kCount; ++length) {
    packed.append(reinterpret_cast<const char*>(&length), sizeof length).append(length, '\xff');
  }
  FakeMemory memory({});
  const auto backing = memory.Allocate({.byte_size = packed.size() + 100}).value();
  ASSERT_TRUE(backing->Write(7, packed));
  v1::Tensor tensor;
  tensor.add_shape(kCount);
  tensor.mutable_slice()->set_offset(7);

  tensor.mutable_slice()->set_byte_size(packed.size() + 50);
  EXPECT_EQ(MeasureStrings(tensor, *backing).value(), packed.size());
  tensor.mutable_slice()->set_byte_size(packed.size() - 1);
  EXPECT_EQ(MeasureStrings(tensor, *backing).error().reason(), v1::REASON_TENSOR_MISMATCH);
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

TEST(ModelQueues, ARequestThatCannotBeAnsweredInTimeGivesWay) {
  using namespace std::chrono_literals;
  ManualScheduler scheduler;
  const Config config = {.models = {{"", {.max_in_flight = 1}}}};
  ModelQueues queues(scheduler, config);
  std::string admitted;
  const auto join = [&](const char* name, Duration time_left) {
    return queues
        .Join(Model(), {.deadline = scheduler.Now() + time_left},
              [&admitted, name] { admitted += name; })
        .value();
  };
  for (int request = 0; request < 50; ++request) {
    const auto ticket = join("", 1h);
    scheduler.Advance(100ms);
    ticket->NoteReply();
  }

  auto running = join("", 1h);
  const auto hopeless = join("hopeless ", 50ms);
  auto hopeful = join("hopeful ", 1s);
  running.reset();
  hopeful.reset();
  scheduler.Settle();

  EXPECT_EQ(admitted, "hopeful hopeless ");
}

TEST(ModelQueues, AHigherPriorityGoesFirst) {
  ManualScheduler scheduler;
  const Config config = {.models = {{"", {.max_in_flight = 1}}}};
  ModelQueues queues(scheduler, config);
  const Model model = {.priority_levels = 3, .default_priority = 2};
  auto running = queues.Join(model, {}, [] {}).value();
  const auto low = queues.Join(model, {.priority = 3}, [] {}).value();
  auto usual = queues.Join(model, {}, [] {}).value();
  auto urgent = queues.Join(model, {.priority = 1}, [] {}).value();

  running.reset();
  EXPECT_TRUE(urgent->IsAdmitted());
  urgent.reset();
  EXPECT_TRUE(usual->IsAdmitted());
  EXPECT_FALSE(low->IsAdmitted());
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
