// More calls at once than the daemon allows a connection.
#include "harness.h"

namespace tensorlease::test {
namespace {

using ManyCalls = WithClient;

constexpr int32_t kTooMany = 4200;

TEST_F(ManyCalls, WaitTheirTurnAndHoldUpNothingThatFreesAPlace) {
  const Model crowded = Load("counter");
  const Sequence sum = Load("running_sum").OpenSequence();
  sum.Infer(Input0({1}));
  const Stream stream = Load("repeat").InferStream({{"COUNT", IntTensor({-1})}});
  EXPECT_TRUE(stream.Wait());
  const Io io = Load("slow").Lease();
  const Gate io_gate;
  const Future abandoned = io.InferAsync({.parameters = io_gate.parameters()});
  io_gate.AwaitArrival();
  const RawLease raw = client_.Lease(1);
  const std::string path = raw.info().path;
  raw.Whole().Share();  // So that the pool will not take it.

  const Gate gate;
  std::vector<Future> futures(kTooMany);
  for (Future& future : futures) {
    future = crowded.InferAsync(Input0({0}), {.parameters = gate.parameters()});
  }
  const Error late =
      Thrown([&] { crowded.InferAsync(Input0({0}), {.timeout = 10 * kBriefly}).Get(); });
  EXPECT_EQ(late.reason(), Reason::kTimeout);
  EXPECT_EQ(late.outcome(), Outcome::kNotRun);

  raw.Release();
  EXPECT_TRUE(Eventually([&] { return !std::filesystem::exists(path); }));
  abandoned.Cancel();
  EXPECT_ERROR(kCancelled, "", abandoned.Get());
  io_gate.Open();
  EXPECT_TRUE(io.Settle());
  stream.Cancel();
  EXPECT_TRUE(
      Eventually([] { return Ask({"journal", "repeat", "event"}) == "request cancelled"; }));
  EXPECT_EQ(Output0(sum.InferAsync(Input0({2})).Get()), Ints{3});
  sum.End();
  EXPECT_EQ(Ask({"journal", "running_sum", "end"}), "False False True");

  // Running all of them would only take long.
  for (int32_t index = 0; index < kTooMany - 10; ++index) {
    futures[index].Cancel();
  }
  gate.Open();
  for (int32_t index = kTooMany - 10; index < kTooMany; ++index) {
    EXPECT_TRUE(futures[index].Get().outputs.contains("RUNS"));
  }
}

TEST_F(ManyCalls, StepsAllRunAndDoNotStarveTheSequenceThatHasTheSlot) {
  const auto step = [](int32_t mark) -> Tensors {
    return {{"INPUT0", {std::vector{0.F}, {1, 1}}}, {"SHAPE", IntTensor({mark, 1})}};
  };
  const Model one_slot = Load("shape_sequence");
  const Sequence holder = one_slot.OpenSequence();
  holder.Infer(step(1));
  const Sequence waiter = one_slot.OpenSequence();
  std::vector<Future> steps(kTooMany);
  for (int32_t index = 0; index < kTooMany; ++index) {
    steps[index] = waiter.InferAsync(step(index + 2));
  }
  EXPECT_LT(client_.ListLeases().size(), 300);
  holder.InferAsync(step(1), {.sequence_end = true}).Get();
  // Each answer has the mark of the step that the model ran before.
  for (int32_t index = 0; index < kTooMany; ++index) {
    ASSERT_EQ(steps[index].Get().parameters["previous_shape"], Parameter(index + 1));
  }
}

TEST_F(ManyCalls, RequestsThatCannotSettleKeepNoOtherFromSettling) {
  constexpr int kStuck = 400;
  const Model one_slot = Load("running_sum");
  const Io io = Load("slow").Lease();
  const Sequence holder = one_slot.OpenSequence();
  holder.Infer(Input0({1}));
  std::vector<Future> starts(kStuck);
  for (Future& start : starts) {
    start = one_slot.OpenSequence().InferAsync(Input0({1}));
  }
  EXPECT_TRUE(Eventually([] { return AskNumber({"sent_to_triton"}) > kStuck; }));
  for (const Future& start : starts) {
    start.Cancel();
    EXPECT_ERROR(kCancelled, "", start.Get());
  }

  const Gate gate;
  gate.Abandon([&](const InferOptions& options) { io.Infer(options); });
  gate.Open();
  EXPECT_TRUE(io.Settle(kPatiently));
  holder.End();
  EXPECT_TRUE(Eventually([] { return AskNumber({"sequences"}) == 0; }));
}

}  // namespace
}  // namespace tensorlease::test
