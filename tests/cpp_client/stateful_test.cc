// Sequences and streams.
#include <algorithm>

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

TEST_F(Sequences, KeepTheirOwnSums) {
  const Model model = Load("running_sums");
  const Sequence one = model.OpenSequence();
  const Sequence other = model.OpenSequence();
  EXPECT_EQ(Step(one, 1), 1);
  EXPECT_EQ(Step(other, 10), 10);
  EXPECT_EQ(Step(one, 2, true), 3);
  EXPECT_EQ(Step(other, 20, true), 30);
  EXPECT_ERROR(kSequenceNotStarted, "has ended", Step(one, 1));
  EXPECT_EQ(Step(model.OpenSequence(), 7, true), 7);
  EXPECT_EQ(Ask({"journal", "running_sums", "end"}), "False False True True True");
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

TEST_F(Sequences, TakeLeases) {
  const Model model = Load("running_sum");
  const Sequence sum = model.OpenSequence();
  const Io io = model.Lease();
  io.Write("INPUT0", IntTensor({4}));
  EXPECT_EQ(Output0(sum.Infer(io)), Ints{4});
  EXPECT_ERROR(kInvalidRequest, "'running_sum'", sum.Infer(Load("slow").Lease()));
  EXPECT_EQ(Output0(sum.InferAsync(io, {.sequence_end = true}).Get()), Ints{8});
}

TEST_F(Sequences, CallersIdReachesTheModel) {
  EXPECT_EQ(Step(Load("adds_id").OpenSequence({.id = 1000}), 1, true), 1001);
  EXPECT_EQ(Step(Load("adds_text_id").OpenSequence({.id = "2000"}), 1, true), 2001);
  EXPECT_ERROR(kInvalidRequest, "positive", Load("adds_id").OpenSequence({.id = 0}));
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

TEST_F(Sequences, RefusedStepChangesNothing) {
  const Model model = Load("running_sums");
  const Sequence sum = model.OpenSequence({.id = 9});
  const InferOptions reserved{.parameters = {{"triton_x", 1}}, .sequence_end = true};
  EXPECT_ERROR(kInvalidRequest, "triton_x", sum.Infer(Input0({1}), reserved));
  EXPECT_EQ(Step(sum, 1), 1);
  EXPECT_ERROR(kSequenceInUse, "", Step(model.OpenSequence({.id = 9}), 100));
  EXPECT_EQ(Step(sum, 2, true), 3);
}

TEST_F(Sequences, SharedOneIsContinuedByAnotherClient) {
  const Model model = Load("running_sums");
  const auto turn = [](bool start, int32_t term) {
    const Model own = Connect().GetModel("running_sums");
    return Step(own.OpenSequence({.id = 77, .shared = true, .start = start}), term);
  };
  EXPECT_EQ(turn(true, 1), 1);
  EXPECT_EQ(turn(false, 2), 3);
  model.OpenSequence({.id = 77, .shared = true, .start = false}).End();
  EXPECT_EQ(Ask({"journal", "running_sums", "end"}), "False False True");
  EXPECT_ERROR(kInvalidRequest, "needs an id", model.OpenSequence({.shared = true}));
  EXPECT_ERROR(kInvalidRequest, "shared", model.OpenSequence({.id = 1, .start = false}));
}

TEST_F(Sequences, ForgottenOneIsReportedLostAndNeverRestarted) {
  const Model model = Load("forgetful_sum");
  const Sequence forgotten = model.OpenSequence();
  Step(forgotten, 1);
  // The model has one slot, so this returns once Triton has forgotten the other.
  Step(model.OpenSequence(), 1, true);
  EXPECT_ERROR(kSequenceLost, "", Step(forgotten, 1));
  Thrown([&] { Step(forgotten, 1); });
  EXPECT_EQ(Ask({"journal", "forgetful_sum", "start"}), "True True");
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

TEST_F(Streams, ErrorComesAfterTheResponsesBeforeIt) {
  const Stream stream =
      Load("repeat").InferStream({{"COUNT", IntTensor({5})}, {"FAIL_AT", IntTensor({2})}});
  EXPECT_EQ(IndexOf(stream.Next().value()), 0);
  EXPECT_EQ(IndexOf(stream.Next().value()), 1);
  EXPECT_ERROR(kModelFailed, "failed at response 2", stream.Next());
}

TEST_F(Streams, DroppingOneStopsTheModel) {
  EXPECT_TRUE(Load("repeat").InferStream({{"COUNT", IntTensor({-1})}}).Next());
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
