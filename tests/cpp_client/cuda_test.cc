// GPU leases. tests/cuda/test_cpp_client.py runs these, on the emulated driver or on hardware.
#include <dlfcn.h>
#include <unistd.h>

#include "harness.h"

namespace tensorlease::test {
namespace {

const Placement kOnGpu{Memory::kCuda};

// Calls the driver as an app's own CUDA code would.
template <typename... Arguments>
void Cu(const char* function, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, function))(arguments...), 0)
      << function;
}

void* CurrentContext() {
  void* context = nullptr;
  Cu("cuCtxGetCurrent", &context);
  return context;
}

void UseDevice(int ordinal) {
  int device = 0;
  void* context = nullptr;
  Cu("cuInit", 0U);
  Cu("cuDeviceGet", &device, ordinal);
  Cu("cuDevicePrimaryCtxRetain", &context, device);
  Cu("cuCtxSetCurrent", context);
}

void* SideStream() {
  constexpr unsigned kNonBlocking = 1;
  void* stream = nullptr;
  Cu("cuStreamCreate", &stream, kNonBlocking);
  return stream;
}

// Queues work that sets each of 16 INT32 to `byte` times 0x01010101.
void Produce(void* pointer, unsigned char byte, void* stream) {
  Cu("cuMemsetD8Async", pointer, byte, 16 * sizeof(int32_t), stream);
}

Tensor Sixteen(int32_t value) {
  return IntTensor(Ints(16, value), {1, 16});
}

class Gpu : public WithClient {
 protected:
  static void ExpectAddsAndSubtracts(const Io& io) {
    io.Write("INPUT0", Sixteen(5));
    io.Write("INPUT1", Sixteen(3));
    const Result result = io.Infer();
    EXPECT_EQ(Output0(result), Ints(16, 8));
    EXPECT_EQ(result["OUTPUT1"].ToVector<int32_t>(), Ints(16, 2));
  }

  const Model simple_ = Load("simple");
};

using BothRoutes = Gpu;
using TwoGpus = Gpu;
using ReversedOrder = Gpu;
using SeesOnlyTheSecond = Gpu;
using Emulated = Gpu;
using AnotherUser = Gpu;
using LimitedTo8MiB = Gpu;

TEST_F(BothRoutes, FourSeparateLeasesAddAndSubtract) {
  std::vector<Tensor> tensors;
  tensors.reserve(4);
  for (int index = 0; index < 4; ++index) {
    tensors.push_back(client_.Lease(64, kOnGpu).Slice(DataType::kInt32, {1, 16}));
  }
  tensors[0].CopyFrom(Sixteen(5));
  tensors[1].CopyFrom(Sixteen(3));
  simple_.Infer({{"INPUT0", tensors[0]}, {"INPUT1", tensors[1]}},
                {.outputs = {{.name = "OUTPUT0", .into = tensors[2]},
                             {.name = "OUTPUT1", .into = tensors[3]}}});
  EXPECT_EQ(tensors[2].ToVector<int32_t>(), Ints(16, 8));
  EXPECT_EQ(tensors[3].ToVector<int32_t>(), Ints(16, 2));
  EXPECT_EQ(client_.ListLeases().size(), 4);
}

TEST_F(BothRoutes, OneLaidOutLeaseAddsAndSubtracts) {
  const Io io = simple_.Lease({.placement = {Memory::kAuto}});
  ASSERT_EQ(io.leases().size(), 1);
  EXPECT_EQ(io.leases()[0].memory, Memory::kCuda);
  EXPECT_EQ(client_.ListLeases().at(0).device, Ask({"uuid", "0"}));
  ExpectAddsAndSubtracts(io);
  EXPECT_EQ(io.Infer()["OUTPUT0"].device(), 0);
  EXPECT_ERROR(kInvalidRequest, "on a GPU", io["INPUT0"].Values<int32_t>());
  EXPECT_ERROR(kInvalidRequest, "host lease", io["INPUT0"].Share());
}

TEST_F(Gpu, InferWaitsForAProducerOnTheDefaultOrASideStream) {
  const Io io = simple_.Lease({.placement = kOnGpu});
  io.Write("INPUT1", Sixteen(0));
  UseDevice(0);
  unsigned char byte = 0;
  for (void* stream : {static_cast<void*>(nullptr), SideStream()}) {
    Produce(io["INPUT0"].DevicePointer<int32_t>().get(), ++byte, stream);
    EXPECT_EQ(Output0(io.Infer({.cuda_stream = stream})), Ints(16, byte * 0x01010101));
  }
}

void ExpectTakesOwnDeviceMemory(const Model& simple) {
  UseDevice(0);
  void* own = nullptr;
  void* stream = SideStream();
  Cu("cuMemAlloc_v2", &own, size_t{64});
  Produce(own, 1, stream);
  const Result result = simple.Infer(
      {{"INPUT0", Tensor::FromDevice(DataType::kInt32, {1, 16}, own)}, {"INPUT1", Sixteen(1)}},
      {.cuda_stream = stream});
  EXPECT_EQ(Output0(result), Ints(16, 0x01010102));
}

TEST_F(Gpu, InferTakesTheCallersOwnDeviceMemory) {
  ExpectTakesOwnDeviceMemory(simple_);
}

TEST_F(LimitedTo8MiB, InputThatGetsNoLeaseGoesInline) {
  const RawLease all = client_.Lease(8 * kMiB, kOnGpu);
  ExpectTakesOwnDeviceMemory(simple_);
}

TEST_F(Gpu, ReusedLeaseIsNotWrittenByItsLastUsersWork) {
  UseDevice(0);
  Produce(simple_.Lease({.placement = kOnGpu})["INPUT0"].DevicePointer().get(), 9, SideStream());
  const Io reused = simple_.Lease({.placement = kOnGpu});
  reused.Write("INPUT0", Sixteen(5));
  Cu("cuCtxSynchronize");
  EXPECT_EQ(reused["INPUT0"].ToVector<int32_t>(), Ints(16, 5));
  EXPECT_EQ(client_.ListLeases().size(), 1);
}

TEST_F(Gpu, RingSlotIsNotWrittenByItsLastUsersWork) {
  UseDevice(0);
  const Ring ring = simple_.LeaseRing(1, {.placement = kOnGpu});
  Produce(ring.Acquire()["INPUT0"].DevicePointer().get(), 9, SideStream());
  const Io reused = ring.Acquire();
  Cu("cuCtxSynchronize");
  EXPECT_EQ(reused["INPUT0"].ToVector<int32_t>(), Ints(16, 0));
}

TEST_F(Gpu, IdleLeaseExpiresDuringACaptureWithoutSpoilingIt) {
  UseDevice(0);
  const Client client = Connect({.pool_idle = std::chrono::milliseconds(200)});
  void* captured = SideStream();
  Produce(client.Lease(64, kOnGpu).Slice(DataType::kInt32, {16}).DevicePointer().get(), 9,
          SideStream());

  constexpr int kGlobalMode = 0;
  Cu("cuStreamBeginCapture_v2", captured, kGlobalMode);
  EXPECT_TRUE(Eventually([&] { return client.ListLeases().empty(); }));
  void* graph = nullptr;
  Cu("cuStreamEndCapture", captured, &graph);
}

TEST_F(Gpu, LeaseThatAnAbandonedRequestHeldIsGivenBackOnlyByTheProgram) {
  UseDevice(0);
  void* captured = SideStream();
  const Gate gate;
  {
    const Io io = simple_.Lease({.placement = kOnGpu});
    Produce(io["INPUT0"].DevicePointer().get(), 9, nullptr);
    gate.Abandon([&](const InferOptions& options) { io.Infer(options); });
  }

  constexpr int kGlobalMode = 0;
  Cu("cuStreamBeginCapture_v2", captured, kGlobalMode);
  gate.Open();
  // The model takes one request at a time, so the abandoned one ends before this does.
  simple_.Infer({{"INPUT0", Sixteen(1)}, {"INPUT1", Sixteen(1)}});
  void* graph = nullptr;
  Cu("cuStreamEndCapture", captured, &graph);
  client_.Close();
  Ask({"await_nothing_left"});
}

TEST_F(Gpu, SourceMayOverlapItsDestination) {
  const RawLease lease = client_.Lease(64, kOnGpu);
  lease.Slice(DataType::kInt32, {4}).CopyFrom(IntTensor({1, 2, 3, 4}));
  lease.Slice(DataType::kInt32, {3}, 4).CopyFrom(lease.Slice(DataType::kInt32, {3}));
  EXPECT_EQ(lease.Slice(DataType::kInt32, {4}).ToVector<int32_t>(), (Ints{1, 1, 2, 3}));

  const Io io = simple_.Lease({.placement = kOnGpu});
  io.Write("INPUT1", Sixteen(1));
  io.Bind("INPUT0", io.Infer()["OUTPUT0"]);
  EXPECT_EQ(Output0(io.Infer()), Ints(16, 2));
}

TEST_F(Gpu, PointerThatIsTakenAfterATimeoutReachesTheModel) {
  const Io io = simple_.Lease({.placement = kOnGpu});
  io.Write("INPUT0", Sixteen(5));
  io.Write("INPUT1", Sixteen(3));
  const auto in_lease = io["INPUT0"].DevicePointer<const int32_t>();
  const Gate gate;
  gate.Abandon([&](const InferOptions& options) { io.Infer(options); });
  UseDevice(0);
  void* stream = SideStream();
  const auto kept = io["INPUT0"].DevicePointer<int32_t>();
  Produce(kept.get(), 9, stream);
  EXPECT_ERROR(kTimeout, "earlier request", io.Infer({.timeout = kBriefly}));
  Cu("cuCtxSynchronize");
  EXPECT_EQ(Tensor::FromDevice(DataType::kInt32, {16}, in_lease.get()).ToVector<int32_t>(),
            Ints(16, 5));
  gate.Open();
  for (const unsigned char byte : {1, 2}) {
    Produce(kept.get(), byte, stream);
    EXPECT_EQ(Output0(io.Infer({.cuda_stream = stream})), Ints(16, (byte * 0x01010101) + 3));
  }
}

TEST_F(Gpu, StringsWork) {
  const Io io = Load("strings").Lease({.shapes = {{"INPUT0", {2}}},
                                       .byte_sizes = {{"INPUT0", 64}, {"OUTPUT0", 64}},
                                       .placement = kOnGpu});
  const std::vector<std::string> strings{"", "naïve"};
  io.Write("INPUT0", Tensor::FromStrings(strings, {2}));
  const Tensor output = io.Infer()["OUTPUT0"];
  EXPECT_EQ(output.device(), 0);
  EXPECT_EQ(output.ToStrings(), strings);
}

TEST_F(Gpu, PointerOutlivesTheClientAndThenItsMemoryIsFreed) {
  Tensor tensor = client_.Lease(64, kOnGpu).Slice(DataType::kInt32, {1, 16});
  tensor.CopyFrom(Sixteen(4));
  std::shared_ptr<const int32_t> pointer = tensor.DevicePointer<const int32_t>();
  tensor = {};
  client_.Lease(4 * kMiB, kOnGpu);
  client_.Close();
  EXPECT_EQ(Tensor::FromDevice(DataType::kInt32, {16}, pointer.get()).ToVector<int32_t>(),
            Ints(16, 4));
  pointer.reset();
  Ask({"await_nothing_left"});
}

TEST_F(TwoGpus, LayoutMixesThemWithTheHostAndLeavesTheContextAlone) {
  const Layout mixed{.placements = {{"INPUT0", {Memory::kCuda, 1}},
                                    {"OUTPUT0", {Memory::kCuda, Ask({"uuid", "0"})}}}};
  const Io io = simple_.Lease(mixed);
  EXPECT_EQ(io.leases().size(), 3);
  EXPECT_EQ(io["INPUT0"].device(), 1);
  EXPECT_EQ(io["INPUT1"].device(), std::nullopt);
  ExpectAddsAndSubtracts(io);
  EXPECT_EQ(CurrentContext(), nullptr);

  UseDevice(0);
  void* context = CurrentContext();
  io.Write("INPUT0", io.Infer()["OUTPUT0"]);
  EXPECT_EQ(Output0(io.Infer()), Ints(16, 11));
  EXPECT_EQ(CurrentContext(), context);
}

TEST_F(ReversedOrder, OrdinalsAreTheClientsOwn) {
  for (const int ordinal : {0, 1}) {
    const Io io = simple_.Lease({.placement = {Memory::kCuda, ordinal}});
    EXPECT_EQ(io.leases()[0].device, Ask({"uuid", std::to_string(1 - ordinal)}));
    EXPECT_EQ(io["INPUT0"].device(), ordinal);
    ExpectAddsAndSubtracts(io);
  }
}

TEST_F(SeesOnlyTheSecond, UnseenGpuIsRefusedWithTheCauseOrFallenBackFrom) {
  const std::string unseen = Ask({"uuid", "0"});
  EXPECT_ERROR(kMemoryUnavailable, "CUDA_VISIBLE_DEVICES", client_.Lease(1, {Memory::kCuda, 1}));
  EXPECT_ERROR(kMemoryUnavailable, unseen, client_.Lease(1, {Memory::kCuda, unseen}));
  EXPECT_TRUE(client_.ListLeases().empty());

  const Io io = simple_.Lease({.placement = {Memory::kAuto, unseen}});
  EXPECT_EQ(io.leases()[0].memory, Memory::kHost);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, unseen, io.leases()[0].fallback_reason);
  ExpectAddsAndSubtracts(io);
}

TEST_F(AnotherUser, IsToldOfTheUidsOrGivenHostMemory) {
  ASSERT_EQ(seteuid(54321), 0);
  {
    const Client stranger = Connect();
    EXPECT_ERROR(kMemoryUnavailable, "needs one uid", stranger.Lease(1, kOnGpu));
    const Io io = stranger.GetModel("simple").Lease({.placement = {Memory::kAuto}});
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "user 54321", io.leases()[0].fallback_reason);
    ExpectAddsAndSubtracts(io);
  }
  ASSERT_EQ(seteuid(0), 0);
}

TEST_F(LimitedTo8MiB, PoolMakesWayAndThenTheLimitIsNamed) {
  RawLease large;
  EXPECT_TRUE(Eventually([&] {
    client_.Lease(4 * kMiB, kOnGpu);
    return IsGranted([&] { large = client_.Lease(6 * kMiB, kOnGpu); });
  }));
  EXPECT_EQ(client_.ListLeases().size(), 1);
  EXPECT_ERROR(kOutOfMemory, "8 MiB", client_.Lease(4 * kMiB, kOnGpu));
}

TEST_F(Emulated, TenThousandFramesOpenOneHandle) {
  for (int32_t frame = 0; frame < 10'000; ++frame) {
    const Io io = simple_.Lease({.outputs = {"OUTPUT0"}, .placement = kOnGpu});
    io.Write("INPUT0", Sixteen(frame));
    ASSERT_EQ(Output0(io.Infer()), Ints(16, frame));
  }
  EXPECT_EQ(AskNumber({"handles_opened"}), 1);
  EXPECT_EQ(AskNumber({"registrations"}), 1);
}

TEST_F(Emulated, LostGpuIsHeardOfWhileIdleAndTheHostGoesOn) {
  const Io on_gpu = simple_.Lease({.placement = kOnGpu});
  Ask({"break_the_daemons_gpu"});
  EXPECT_ERROR(kMemoryUnavailable, "", client_.Lease(16 * kMiB, kOnGpu));
  EXPECT_TRUE(Eventually([&] {
    try {
      return !on_gpu["INPUT0"];
    } catch (const Error& error) {
      return error.reason() == Reason::kLeaseLost;
    }
  }));
  ExpectAddsAndSubtracts(simple_.Lease());
}

}  // namespace
}  // namespace tensorlease::test
