// Laid-out leases, raw leases and the pool.
#include <algorithm>
#include <filesystem>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Layouts = WithClient;
using RawLeases = WithClient;
using Pool = WithClient;
using WithSmallShm = WithClient;

TEST_F(Layouts, TenThousandFramesTakeOneCallEachAndOneRegistration) {
  constexpr int32_t kFrames = 10'000;
  const Io io = Load("identity_int32").Lease({.shapes = {{"INPUT0", {4}}, {"OUTPUT0", {4}}}});
  const int64_t calls = AskNumber({"calls"});
  for (int32_t frame = 0; frame < kFrames; ++frame) {
    io["INPUT0"].MutableValues<int32_t>()[3] = frame;
    ASSERT_EQ(io.Infer()["OUTPUT0"].Values<int32_t>()[3], frame);
  }
  EXPECT_EQ(AskNumber({"calls"}) - calls, kFrames);
  EXPECT_EQ(AskNumber({"registrations"}), 1);
}

TEST_F(Layouts, ReshapeServesEverySmallerBatch) {
  const Io io = Load("simple_batch").Lease({.shapes = {{"INPUT0", {8, 16}}}});
  for (const int32_t batch : {8, 3, 1, 8}) {
    io.Reshape({{"INPUT0", {batch, 16}}});
    std::ranges::fill(io["INPUT0"].MutableValues<int32_t>(), batch);
    std::ranges::fill(io["INPUT1"].MutableValues<int32_t>(), 100);
    const Result result = io.Infer();
    EXPECT_EQ(result["OUTPUT0"].shape(), (Shape{batch, 16}));
    EXPECT_EQ(Output0(result), Ints(16 * batch, batch + 100));
  }
  EXPECT_ERROR(kTensorMismatch, "cannot hold INT32 [9, 16]",
               io.Reshape({{"INPUT0", {2, 16}}, {"INPUT1", {9, 16}}}));
  EXPECT_ERROR(kTensorMismatch, "cannot hold INT32 [16]", io.Reshape({{"INPUT0", {16}}}));
  EXPECT_ERROR(kTensorUnknown, "it has 'INPUT0', 'INPUT1'", io["OUTPUT0"]);
  EXPECT_EQ(io["INPUT0"].shape(), (Shape{8, 16}));
}

TEST_F(Layouts, EachRequestSendsWhatHasChangedSinceTheLast) {
  const Model model = Load("optional");
  const Io io = model.Lease({.shapes = {{"INPUT1", {4}}}, .without_room = {"INPUT1"}});
  const Io other = model.Lease();
  std::ranges::fill(other["INPUT0"].MutableValues<int32_t>(), 50);
  std::ranges::fill(io["INPUT0"].MutableValues<int32_t>(), 1);
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 1));
  EXPECT_EQ(io.Infer({.outputs = {{"OUTPUT1"}}}).outputs.size(), 1);
  EXPECT_EQ(io.Infer({.id = "named"}).id, "named");
  EXPECT_EQ(io.Infer().id, "");
  EXPECT_EQ(io.Infer().outputs.size(), 2);

  io.Bind("INPUT0", other["INPUT0"]);
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 50));
  // This one has no room, so its bytes travel in each request.
  io.Write("INPUT1", IntTensor({2, 2, 2, 2}));
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 52));
  std::ranges::fill(io["INPUT1"].MutableValues<int32_t>(), 3);
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 53));
}

TEST_F(Layouts, ShapeTensorDoesNotFollowTheBatch) {
  const Io io = Load("shape_tensor").Lease({.shapes = {{"INPUT0", {4, 2}}}});
  io.Write("SHAPE", IntTensor({7, 9}));
  io.Write("INPUT0", {std::vector{1.F, 2.F}, {1, 2}});
  Result result = io.Infer();
  EXPECT_EQ(result["OUTPUT0"].shape(), (Shape{1, 2}));
  EXPECT_EQ(result.parameters["seen_shape"], Parameter(7));
}

TEST_F(Layouts, StringsLieInTheirRoomOrTravelInline) {
  const Model model = Load("identity_bytes");
  const Io roomy =
      model.Lease({.shapes = {{"INPUT0", {2}}}, .byte_sizes = {{"INPUT0", 32}, {"OUTPUT0", 32}}});
  const Io bare = model.Lease({.shapes = {{"INPUT0", {2}}}});
  using Strings = std::vector<std::string>;
  for (const Strings& strings : {Strings{"a longer one", ""}, Strings{"é"}}) {
    for (const Io& io : {roomy, bare}) {
      io.Write("INPUT0", Tensor::FromStrings(strings, {std::ssize(strings)}));
      EXPECT_EQ(io.Infer()["OUTPUT0"].ToStrings(), strings);
    }
  }
  EXPECT_EQ(roomy.Infer()["OUTPUT0"].lease_id(), roomy.leases()[0].id);
  EXPECT_ERROR(kTensorMismatch, "room for 32 bytes, and its strings take 44",
               roomy.Write("INPUT0", Tensor::FromStrings({std::string(40, 'x')}, {1})));
  EXPECT_ERROR(kTensorMismatch, "no room", model.Lease({.shapes = {{"INPUT0", {2}}}})["INPUT0"]);
}

TEST_F(Layouts, BoundThatIsTooSmallSaysWhatIsNeeded) {
  const Io io = Load("detector").Lease({.shapes = {{"BOXES", {4, 4}}}});
  io.Write("COUNT", IntTensor({5000}));
  const Error error = Thrown([&] { io.Infer(); });
  EXPECT_EQ(error.reason(), Reason::kOutputTooSmall);
  EXPECT_EQ(error.tensor(), "BOXES");
  EXPECT_EQ(error.needed_byte_size(), 80'000);
}

TEST_F(Layouts, OutputIsTheNextInputWithoutACopy) {
  const Io detect = Load("detector").Lease({.shapes = {{"BOXES", {10, 4}}}});
  const Model box_sums = Load("box_sums");
  const Io sum = box_sums.Lease({.shapes = {{"BOXES", {10, 4}}}, .without_room = {"BOXES"}});
  detect.Write("COUNT", IntTensor({2}));
  const Tensor boxes = detect.Infer()["BOXES"];
  EXPECT_EQ(boxes.lease_id(), detect.leases()[0].id);

  sum.Bind("BOXES", boxes);
  boxes.MutableValues<float>()[0] = 100;
  EXPECT_EQ(sum.Infer()["SUMS"].ToVector<float>(), (std::vector{106.F, 22.F}));
  EXPECT_EQ(box_sums.Infer({{"BOXES", boxes}})["SUMS"].Values<float>()[0], 106.F);
  EXPECT_EQ(client_.ListLeases().size(), 2) << "no lease was needed to copy the boxes into";

  const std::vector<float> borrowed(4);
  EXPECT_ERROR(kInvalidRequest, "Write", sum.Bind("BOXES", {borrowed, {1, 4}}));
  EXPECT_ERROR(kTensorMismatch, "must be FP32", sum.Bind("BOXES", detect["COUNT"]));
}

TEST_F(Layouts, OverwrittenOutputThrowsRatherThanShowALaterAnswer) {
  const Model model = Load("slow");
  const Io io = model.Lease();
  const Tensor first = io.Infer()["OUTPUT0"];
  io.Infer();
  EXPECT_ERROR(kInvalidRequest, "overwritten", first.Values<int32_t>());
  EXPECT_ERROR(kInvalidRequest, "overwritten", model.Infer({{"INPUT0", first}}));
}

TEST_F(Layouts, ViewKeepsItsBytesWhateverIsReleased) {
  const Model model = Load("slow");
  const auto run = [&model](int32_t value) {
    const Io io = model.Lease();
    io.Write("INPUT0", IntTensor(Ints(4, value)));
    View<const int32_t> view = io.Infer()["OUTPUT0"].Values<int32_t>();
    io.Release();
    EXPECT_ERROR(kLeaseUnknown, "released", io.Infer());
    return view;
  };
  const View<const int32_t> first = run(1);
  EXPECT_EQ(run(2)[0], 2);
  client_.Close();
  Ask({"await_nothing_left"});
  EXPECT_EQ(first[0], 1);
}

TEST_F(Layouts, AutoFallsBackToTheHostAndCudaSaysWhy) {
  const Model model = Load("slow");
  // No host has this many GPUs, and this Triton can map none.
  EXPECT_ERROR(kMemoryUnavailable, "CUDA", model.Lease({.placement = {Memory::kCuda, 1000}}));
  const Io io = model.Lease({.placement = {Memory::kAuto}});
  EXPECT_EQ(io.leases()[0].memory, Memory::kHost);
  EXPECT_NE(io.leases()[0].fallback_reason, "");
  EXPECT_NE(client_.ListLeases().at(0).fallback_reason, "");
  io.Write("INPUT0", IntTensor({1, 2, 3, 4}));
  EXPECT_EQ(Output0(io.Infer()), (Ints{1, 2, 3, 4}));
}

TEST_F(RawLeases, HoldInputsAndOutputsWhereTheCallerSays) {
  const RawLease lease = client_.Lease(128);
  const Tensor input = lease.Slice(DataType::kInt32, {4});
  const Tensor room = lease.Slice(DataType::kInt32, {16}, 64);
  input.CopyFrom(IntTensor({1, 2, 3, 4}));
  const Result result =
      Load("identity_int32")
          .Infer({{"INPUT0", input}}, {.outputs = {{.name = "OUTPUT0", .into = room}}});
  EXPECT_EQ(Output0(result), (Ints{1, 2, 3, 4}));
  EXPECT_EQ(result["OUTPUT0"].Bytes().data(), lease.Whole().Bytes().data() + 64);

  const std::vector<LeaseInfo> listed = client_.ListLeases();
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].id, lease.info().id);
  EXPECT_EQ(listed[0].path, lease.info().path);
  EXPECT_TRUE(Connect().ListLeases().empty());
}

TEST_F(RawLeases, RefuseWhatDoesNotFit) {
  const RawLease lease = client_.Lease(64);
  EXPECT_ERROR(kSliceOutOfRange, "only 64", lease.Slice(DataType::kInt32, {17}));
  EXPECT_ERROR(kSliceOutOfRange, "only 64", lease.Slice(DataType::kUint8, {2}, SIZE_MAX));
  EXPECT_ERROR(kInvalidRequest, "aligned", lease.Slice(DataType::kInt32, {1}, 2));
  EXPECT_ERROR(kTensorMismatch, "cannot copy", lease.Whole().CopyFrom(IntTensor({1})));
  EXPECT_ERROR(kInvalidRequest, "at least one byte", client_.Lease(0));
  const Tensor foreign = Connect().Lease(64).Whole();
  EXPECT_ERROR(kLeaseUnknown, "this client's",
               Load("identity_int32")
                   .Infer(Input0({1}), {.outputs = {{.name = "OUTPUT0", .into = foreign}}}));
  lease.Release();
  lease.Release();
  EXPECT_ERROR(kLeaseUnknown, "released", lease.Whole());
}

TEST_F(RawLeases, AnotherClientsTensorIsCopied) {
  const Tensor foreign = Connect().Lease(16).Slice(DataType::kInt32, {4});
  foreign.CopyFrom(IntTensor({4, 3, 2, 1}));
  EXPECT_EQ(Output0(Load("identity_int32").Infer({{"INPUT0", foreign}})), (Ints{4, 3, 2, 1}));
}

TEST_F(Pool, LeasePerRequestCostsNoCallButTheInference) {
  const Model model = Load("slow");
  model.Lease().Infer();
  const int64_t calls = AskNumber({"calls"});
  for (int round = 0; round < 10; ++round) {
    model.Lease().Infer();
    model.Infer(Input0(Ints(4)));
    client_.Lease(100 + round);
  }
  EXPECT_EQ(AskNumber({"calls"}) - calls, 20);
  EXPECT_EQ(AskNumber({"registrations"}), 1);
}

TEST_F(Pool, IsBoundedInBytes) {
  const Client client = Connect({.pool_bytes = 2 * kMiB, .pool_idle = kForever});
  std::vector<RawLease> leases{client.Lease(kMiB), client.Lease(kMiB), client.Lease(kMiB),
                               client.Lease(3 * kMiB)};
  EXPECT_EQ(client.ListLeases().size(), 4);
  leases.clear();
  EXPECT_EQ(client.ListLeases().size(), 2);

  const Client unpooled = Connect({.pool_bytes = 0});
  EXPECT_EQ(unpooled.Lease(100).info().byte_size, 100);
  EXPECT_TRUE(unpooled.ListLeases().empty());
}

TEST_F(Pool, ExpiresWhileTheAppIsIdle) {
  const Client client = Connect({.pool_idle = kBriefly});
  for (int round = 0; round < 2; ++round) {
    const std::string path = client.Lease(kMiB).info().path;
    EXPECT_TRUE(Eventually([&] { return !std::filesystem::exists(path); }));
  }
}

// /dev/shm has 15.5 MiB in these.
TEST_F(WithSmallShm, PoolMakesWayForItsOwnClientAndForAnIdleOnesNeighbour) {
  const auto makes_way_for = [&](const Client& needy) {
    return Eventually([&] {
      client_.Lease(10 * kMiB, {}, kForever, kPatiently);
      return IsGranted([&] { EXPECT_GE(needy.Lease(12 * kMiB).info().byte_size, 12 * kMiB); });
    });
  };
  EXPECT_TRUE(makes_way_for(client_));
  EXPECT_EQ(client_.ListLeases().size(), 1);
  EXPECT_TRUE(makes_way_for(Connect()));
  EXPECT_TRUE(client_.ListLeases().empty());
}

TEST_F(WithSmallShm, SizeThatFitsIsGrantedThoughItsClassDoesNot) {
  const RawLease lease = client_.Lease((15 * kMiB) + 1);
  EXPECT_EQ(lease.info().byte_size, (15 * kMiB) + 1);
  EXPECT_ERROR(kOutOfMemory, "/dev/shm", client_.Lease(32 * kMiB));
}

}  // namespace
}  // namespace tensorlease::test
