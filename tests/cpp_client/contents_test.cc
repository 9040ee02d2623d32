// What leases hold: zeros at first, and the right bytes when a source and a destination overlap.
#include <algorithm>
#include <numeric>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Zeros = WithClient;
using Aliasing = WithClient;

bool IsAllZeros(const Tensor& tensor) {
  return std::ranges::all_of(tensor.Bytes(), [](std::byte byte) { return byte == std::byte{0}; });
}

Ints Counting(int32_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST_F(Zeros, FillAReusedRawLeaseWhateverSizeItHadBefore) {
  for (const size_t size : {4000, 10, 60'000, 4000}) {
    const Tensor whole = client_.Lease(size).Whole();
    EXPECT_TRUE(IsAllZeros(whole)) << size;
    std::ranges::fill(whole.MutableValues<uint8_t>(), 7);
  }
  EXPECT_EQ(client_.ListLeases().size(), 1);
}

TEST_F(Aliasing, InputsMayBeSwappedOrShiftedOntoThemselves) {
  const Model model = Load("simple");
  const Io io = model.Lease();
  io.Write("INPUT0", IntTensor(Ints(16, 10), {1, 16}));
  io.Write("INPUT1", IntTensor(Ints(16, 100), {1, 16}));
  const Result swapped = model.Infer({{"INPUT0", io["INPUT1"]}, {"INPUT1", io["INPUT0"]}});
  EXPECT_EQ(swapped["OUTPUT1"].ToVector<int32_t>(), Ints(16, 90));

  const Io echo = Load("identity_int32").Lease({.shapes = {{"INPUT0", {4}}}});
  echo.Write("INPUT0", IntTensor({1, 2, 3, 4}));
  const View<const int32_t> view = echo["INPUT0"].Values<int32_t>();
  echo.Write("INPUT0", Tensor(std::span(view).subspan(1), {3}));
  EXPECT_EQ(Output0(echo.Infer()), (Ints{2, 3, 4}));
}

TEST_F(Aliasing, OutputMayOverwriteItsOwnInput) {
  const RawLease lease = client_.Lease(128);
  const Tensor first = lease.Slice(DataType::kInt32, {1, 16});
  const Tensor second = lease.Slice(DataType::kInt32, {1, 16}, 64);
  first.CopyFrom(IntTensor(Ints(16, 100), {1, 16}));
  second.CopyFrom(IntTensor(Ints(16, 10), {1, 16}));
  Load("simple").Infer(
      {{"INPUT0", first}, {"INPUT1", second}},
      {.outputs = {{.name = "OUTPUT0", .into = second}, {.name = "OUTPUT1", .into = first}}});
  EXPECT_EQ(first.ToVector<int32_t>(), Ints(16, 90));
  EXPECT_EQ(second.ToVector<int32_t>(), Ints(16, 110));
}

using WithLimits = WithClient;

TEST_F(WithLimits, OverwrittenInputThatGetsNoLeaseGoesInline) {
  const RawLease last_allowed = client_.Lease(1);
  const Tensor both = client_.Lease(64).Slice(DataType::kInt32, {1, 16});
  both.CopyFrom(IntTensor(Ints(16, 100), {1, 16}));
  Load("simple").Infer({{"INPUT0", both}, {"INPUT1", both}},
                       {.outputs = {{.name = "OUTPUT0", .into = both}}});
  EXPECT_EQ(both.ToVector<int32_t>(), Ints(16, 200));
}

TEST_F(Aliasing, OutputMayBeFedBackToItsOwnLease) {
  const Io io = Load("simple").Lease();
  io.Write("INPUT1", IntTensor(Ints(16, 1), {1, 16}));
  io.Write("INPUT0", io.Infer()["OUTPUT0"]);
  Result result = io.Infer();
  for (int32_t expected = 3; expected < 6; ++expected) {
    io.Bind("INPUT0", result["OUTPUT0"]);
    result = io.Infer();
    EXPECT_EQ(Output0(result), Ints(16, expected));
  }
}

TEST_F(Aliasing, AttachedTensorMayOverlapItsLease) {
  constexpr int32_t kCount = 100'000;
  const RawLease lease = client_.Lease((kCount + 1) * sizeof(int32_t));
  const Tensor front = lease.Slice(DataType::kInt32, {kCount});
  const Tensor back = lease.Slice(DataType::kInt32, {kCount}, sizeof(int32_t));
  for (const auto& [to, from] : {std::pair{back, front}, {front, back}}) {
    from.CopyFrom(IntTensor(Counting(kCount)));
    to.CopyFrom(Attach(from.Share()));
    EXPECT_TRUE(to.ToVector<int32_t>() == Counting(kCount));
  }
}

}  // namespace
}  // namespace tensorlease::test
