// Hundreds of calls at once.
#include "harness.h"

namespace tensorlease::test {
namespace {

using ManyCalls = WithClient;

TEST_F(ManyCalls, DoNotTakeALeaseEachForAFewKibibytes) {
  const Model model = Load("strings");
  const std::vector<std::string> text{std::string(8000, 'x')};
  const Tensors inputs{{"INPUT0", Tensor::FromStrings(text, {1})}};
  const Gate gate;
  std::vector<Future> futures(400);
  for (Future& future : futures) {
    future = model.InferAsync(inputs, {.parameters = gate.parameters()});
  }
  EXPECT_LT(client_.ListLeases().size(), 300);
  gate.Open();
  EXPECT_EQ(futures.back().Get()["OUTPUT0"].ToStrings(), text);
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
