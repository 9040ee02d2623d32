// Sequences and streams.
#include <algorithm>
#include <future>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Sequences = WithClient;
using Streams = WithClient;

int32_t Step(const Sequence& sequence, int32_t term, bool last = false) {
  return Output0(sequence.Infer(Input0({term}), {.sequence_end = last}))[0];
}

int32_t IndexOf(const Result& part) {
  return part["INDEX"].Values<int32_t>()[0];
}

TEST_F(Sequences, StayInOrderWhenPipelined) {
  const Sequence sum = Load("running_sum").OpenSequence();
  int32_t total = 0;
  for (int round = 0; round < 10; ++round) {
    std::vector<std::pair<Future, int32_t>> steps;
    for (int32_t term = 1; term <= 10; ++term) {
      total += term;
      steps.emplace_back(sum.InferAsync(Input0({term})), total);
    }
    EXPECT_EQ(Step(sum, 0), total);
    for (const auto& [future, expected] : steps) {
      EXPECT_EQ(Output0(future.Get()), Ints{expected});
    }
  }
}

TEST_F(Sequences, BlockingStepDoesNotOvertakeOneThatIsStillBeingSent) {
  const Model model = Load("running_sum");
  const Sequence sum = model.OpenSequence();
  const Io io = model.Lease();
  io.Write("INPUT0", IntTensor({100}));
  EXPECT_EQ(Output0(sum.Infer(io)), Ints{100});
  const Parameters bulky{{"padding", std::string(4 << 20, 'x')}};
  const Future slow_to_send = sum.InferAsync(Input0({10}), {.parameters = bulky});
  EXPECT_EQ(Output0(sum.Infer(io)), Ints{210});
  EXPECT_EQ(Output0(slow_to_send.Get()), Ints{110});
}

TEST_F(Sequences, SubmittedStepMayTakeALease) {
  const Model model = Load("running_sum");
  const Sequence sum = model.OpenSequence();
  const Io io = model.Lease();
  io.Write("INPUT0", IntTensor({4}));
  EXPECT_EQ(Output0(sum.InferAsync(io, {.sequence_end = true}).Get()), Ints{4});
}

TEST_F(Sequences, IdMustBePositive) {
  EXPECT_ERROR(kInvalidRequest, "positive", Load("adds_id").OpenSequence({.id = 0}));
  EXPECT_ERROR(kInvalidRequest, "positive", Load("adds_id").OpenSequence({.id = -1}));
}

TEST_F(Sequences, IdMayHave64Bits) {
  EXPECT_EQ(Step(Load("running_sum").OpenSequence({.id = UINT64_MAX}), 3, true), 3);
}

TEST_F(Sequences, DroppedOneIsEndedAndFreesItsSlotAndId) {
  const Model model = Load("running_sum");
  for (const SequenceOptions& options : {SequenceOptions{}, {.id = 5}, {.id = 5}, {}}) {
    EXPECT_EQ(Step(model.OpenSequence(options), 3), 3);
  }
  const Sequence ended = model.OpenSequence();
  EXPECT_EQ(Step(ended, 3), 3);
  ended.End();
  EXPECT_EQ(Ask({"journal", "running_sum", "end"}),
            "False True False True False True False True False True");
}

TEST_F(Sequences, SubmittedStepThatDidNotRunFailsThoseAfterIt) {
  const Sequence sum = Load("running_sum").OpenSequence();
  EXPECT_EQ(Step(sum, 1), 1);
  const Gate gate;
  const Future held = sum.InferAsync(Input0({2}), {.parameters = gate.parameters()});
  const Future missed = sum.InferAsync(Input0({4}));
  const Future sent_already = sum.InferAsync(Input0({8}));
  gate.AwaitArrival();
  missed.Cancel();
  EXPECT_ERROR(kCancelled, "", missed.Get());
  gate.Open();
  EXPECT_EQ(Output0(held.Get()), Ints{3});
  EXPECT_ERROR(kSequenceStepMissed, "", sent_already.Get());

  const Error later = Thrown([&] { Step(sum, 16); });
  EXPECT_EQ(later.reason(), Reason::kSequenceStepMissed);
  EXPECT_EQ(later.outcome(), Outcome::kNotRun);
  sum.End();
  EXPECT_EQ(Ask({"journal", "running_sum", "end"}), "False False True");
}

TEST_F(Sequences, SubmittedStartThatWasRefusedIsNotMadeUpFor) {
  const Model model = Load("running_sums");
  const Sequence first = model.OpenSequence({.id = 9});
  EXPECT_EQ(Step(first, 1), 1);
  const Sequence second = model.OpenSequence({.id = 9});
  EXPECT_ERROR(kSequenceInUse, "", second.InferAsync(Input0({10})).Get());
  EXPECT_ERROR(kSequenceStepMissed, "open already", Step(second, 10));
  second.End();
  EXPECT_EQ(Step(first, 2, true), 3);
}

TEST_F(Sequences, StepBehindAnotherThreadsKeepsItsTimeoutAndFailsThoseAfterIt) {
  const Sequence sum = Load("running_sum").OpenSequence();
  const Gate gate;
  auto held = std::async(std::launch::async,
                         [&] { return sum.Infer(Input0({1}), {.parameters = gate.parameters()}); });
  gate.AwaitArrival();
  EXPECT_ERROR(kTimeout, "another thread", sum.Infer(Input0({2}), {.timeout = kBriefly}));
  EXPECT_ERROR(kSequenceStepMissed, "", Step(sum, 4));
  EXPECT_ERROR(kTimeout, "another thread", sum.End(kBriefly));
  gate.Open();
  EXPECT_EQ(Output0(held.get()), Ints{1});
  EXPECT_TRUE(Eventually([] { return Ask({"journal", "running_sum", "end"}) == "False True"; }));
}

TEST_F(Sequences, EndingDoesNotWaitForAStartThatWasGivenUp) {
  const Model one_slot = Load("running_sum");
  const Sequence holder = one_slot.OpenSequence();
  EXPECT_EQ(Step(holder, 1), 1);
  int64_t sent = 1;
  const auto start = [&](const Sequence& sequence) {
    Future future = sequence.InferAsync(Input0({10}));
    ++sent;
    EXPECT_TRUE(Eventually([&] { return AskNumber({"sent_to_triton"}) == sent; }));
    return future;
  };
  const Sequence ended = one_slot.OpenSequence();
  const Future first = start(ended);
  auto ending = std::async(std::launch::async, [&] { ended.End(); });
  EXPECT_EQ(ending.wait_for(kBriefly), std::future_status::timeout);
  first.Cancel();
  ending.get();

  Sequence dropped = one_slot.OpenSequence({.id = 5});
  start(dropped).Cancel();
  const auto began = std::chrono::steady_clock::now();
  dropped = {};
  EXPECT_LT(std::chrono::steady_clock::now() - began, std::chrono::seconds(4));

  EXPECT_EQ(Step(holder, 1, true), 2);
  EXPECT_TRUE(Eventually([] { return AskNumber({"sequences"}) == 0; }));
  EXPECT_EQ(Step(one_slot.OpenSequence(), 5, true), 5);
}

TEST_F(Sequences, EndEndsASharedOneWithoutAStepOfItsOwn) {
  const Model model = Load("running_sums");
  EXPECT_EQ(Step(model.OpenSequence({.id = 77, .shared = true}), 1), 1);
  model.OpenSequence({.id = 77, .shared = true, .start = false}).End();
  EXPECT_EQ(Ask({"journal", "running_sums", "end"}), "False True");
  EXPECT_ERROR(kInvalidRequest, "needs an id", model.OpenSequence({.shared = true}));
  EXPECT_ERROR(kInvalidRequest, "shared", model.OpenSequence({.id = 1, .start = false}));
}

TEST_F(Streams, GiveEveryResponseIntactAndInOrder) {
  const Model model = Load("repeat");
  for (const auto& [count, window] : {std::pair{0, 16U}, {1, 16U}, {20, 1U}, {2000, 16U}}) {
    int32_t expected = 0;
    for (const Result& part :
         model.InferStream({{"COUNT", IntTensor({count})}}, {.window = window})) {
      ASSERT_EQ(IndexOf(part), expected);
      ASSERT_EQ(part["PAYLOAD"].ToVector<uint8_t>(), std::vector<uint8_t>(4, expected % 256));
      ++expected;
    }
    EXPECT_EQ(expected, count);
  }
  EXPECT_ERROR(kModelDecoupled, "repeat", model.Infer({{"COUNT", IntTensor({1})}}));
}

TEST_F(Streams, DroppingOneStopsTheModel) {
  EXPECT_TRUE(Load("repeat").InferStream({{"COUNT", IntTensor({-1})}}).Next());
  EXPECT_TRUE(
      Eventually([] { return Ask({"journal", "repeat", "event"}) == "request cancelled"; }));
}

TEST_F(Streams, StoppingTheThreadThatReadsOneStopsTheModel) {
  const Model model = Load("repeat");
  std::promise<Stream> kept;
  std::jthread reader([&](const std::stop_token& stop) {
    const Stream stream = model.InferStream({{"COUNT", IntTensor({-1})}}, {.cancel = stop});
    stream.Wait();
    kept.set_value(stream);
    EXPECT_ERROR(kCancelled, "", while (stream.Next()){});
  });
  const Stream stream = kept.get_future().get();
  reader = {};
  EXPECT_TRUE(
      Eventually([] { return Ask({"journal", "repeat", "event"}) == "request cancelled"; }));
}

TEST_F(Streams, StalledReaderGetsNoMoreThanItsWindow) {
  const Model echo = Load("echo");
  const Stream stream = Load("repeat").InferStream({{"COUNT", IntTensor({100})}}, {.window = 4});
  EXPECT_TRUE(stream.Wait());
  EXPECT_TRUE(Eventually([] { return Ask({"journal", "repeat", "event"}) == "request finished"; }));
  EXPECT_EQ(Output0(echo.InferAsync(Input0({1})).Get()), Ints{1});

  stream.Cancel();
  int received = 0;
  EXPECT_ERROR(kCancelled, "", while (stream.Next()) { ++received; });
  EXPECT_LE(received, 4);
}

}  // namespace
}  // namespace tensorlease::test
