// Timeouts hold whatever Triton and the daemon do, and what timed out holds nothing up.
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

using CameraLoop = WithClient;
using PausedDaemon = WithClient;
using SharedLease = WithClient;

void Fill(const Tensor& tensor, int32_t value) {
  std::ranges::fill(tensor.MutableValues<int32_t>(), value);
}

void AbandonOn(const Io& io, const Gate& gate) {
  gate.Abandon([&](const InferOptions& options) { io.Infer(options); });
}

TEST_F(CameraLoop, WritesGoOnAndLeaveTheAbandonedRequestsInputsAlone) {
  const Io io = Load("optional").Lease({.shapes = {{"INPUT1", {4}}}});
  const Tensor as_triton_sees_it = Attach(io["INPUT0"].Share());
  Fill(io["INPUT0"], 1);
  Fill(io["INPUT1"], 1000);
  const Gate gate;
  AbandonOn(io, gate);
  for (int32_t frame = 2; frame < 5; ++frame) {
    io["INPUT0"].MutableValues<int32_t>()[0] = frame;
    EXPECT_ERROR(kTimeout, "earlier request", io.Infer({.timeout = kBriefly}));
  }
  EXPECT_EQ(io["INPUT0"].ToVector<int32_t>(), (Ints{4, 1, 1, 1}));
  EXPECT_EQ(as_triton_sees_it.ToVector<int32_t>(), Ints(4, 1));
  EXPECT_EQ(client_.ListLeases().size(), 1);

  gate.Open();
  EXPECT_EQ(Output0(io.Infer()), (Ints{1004, 1001, 1001, 1001}));
  Fill(io["INPUT0"], 5);
  EXPECT_EQ(as_triton_sees_it.ToVector<int32_t>(), Ints(4, 5)) << "writes are in place again";
}

TEST_F(CameraLoop, ViewFromThatTimeKeepsReachingTheModel) {
  const Model model = Load("slow");
  const Io io = model.Lease();
  const Gate gate;
  AbandonOn(io, gate);
  const View<int32_t> kept = io["INPUT0"].MutableValues<int32_t>();
  gate.Open();
  for (int32_t frame = 1; frame < 4; ++frame) {
    std::ranges::fill(kept, frame);
    io["INPUT0"].MutableValues<int32_t>()[3] = -frame;
    EXPECT_EQ(Output0(io.Infer()), (Ints{frame, frame, frame, -frame}));
  }
  kept[0] = 9;
  EXPECT_EQ(Output0(model.Infer({{"INPUT0", io["INPUT0"]}})), (Ints{9, 3, 3, -3}));
}

TEST_F(CameraLoop, ReshapingMeanwhileKeepsWhatWasWritten) {
  const Io io = Load("simple_batch").Lease({.shapes = {{"INPUT0", {2, 16}}}});
  Fill(io["INPUT0"], 1);
  const Gate gate;
  AbandonOn(io, gate);
  io.Write("INPUT0", IntTensor(Ints(16, 2), {1, 16}));
  io.Reshape({{"INPUT0", {2, 16}}});
  io["INPUT0"].MutableValues<int32_t>()[31] = 3;
  gate.Open();
  Ints expected(32, 1);
  std::fill_n(expected.begin(), 16, 2);
  expected.back() = 3;
  EXPECT_EQ(Output0(io.Infer()), expected);
}

TEST_F(CameraLoop, FutureThatIsGivenUpLetsTheWriterGoOn) {
  const Io io = Load("slow").Lease();
  const Gate gate;
  const Future future = io.InferAsync({.parameters = gate.parameters()});
  gate.AwaitArrival();
  auto writing = std::async(std::launch::async, [&] { Fill(io["INPUT0"], 2); });
  EXPECT_EQ(writing.wait_for(kBriefly), std::future_status::timeout);
  future.Cancel();
  writing.get();
  gate.Open();
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 2));
}

TEST_F(CameraLoop, RawLeaseWithOneViewOfInputAndOutput) {
  const Model model = Load("slow");
  const RawLease lease = client_.Lease(128);
  const auto infer = [&](InferOptions options) {
    options.outputs = {{.name = "OUTPUT0", .into = lease.Slice(DataType::kInt32, {4}, 64)}};
    return model.Infer({{"INPUT0", lease.Slice(DataType::kInt32, {4})}}, options);
  };
  Fill(lease.Slice(DataType::kInt32, {4}), 1);
  const Gate gate;
  gate.Abandon(infer);
  const View<int32_t> whole = lease.Slice(DataType::kInt32, {32}).MutableValues<int32_t>();
  whole[0] = 2;
  EXPECT_ERROR(kTimeout, "earlier request", infer({.timeout = kBriefly}));
  gate.Open();
  EXPECT_EQ(Output0(infer({})), (Ints{2, 1, 1, 1}));
  EXPECT_EQ(whole[16], 2);
}

TEST_F(CameraLoop, AfterSettlingOlderViewsReachTheModelAgain) {
  const Io io = Load("slow").Lease();
  const View<int32_t> older = io["INPUT0"].MutableValues<int32_t>();
  const Gate gate;
  AbandonOn(io, gate);
  Fill(io["INPUT0"], 2);
  gate.Open();
  EXPECT_TRUE(io.Settle());
  older[0] = 3;
  EXPECT_EQ(Output0(io.Infer()), (Ints{3, 2, 2, 2}));
}

TEST_F(PausedDaemon, EveryCallWithATimeoutKeepsIt) {
  const Model model = Load("slow");
  const Model identity = Load("identity_int32");
  const Io io = model.Lease();
  const Io other = model.Lease();
  const Sequence sum = Load("running_sums").OpenSequence();
  sum.Infer(Input0({1}));
  const InferOptions brief{.timeout = kBriefly};
  {
    const Pause pause;
    EXPECT_ERROR(kTimeout, "", io.Infer(brief));
    EXPECT_FALSE(io.Settle(kBriefly));
    EXPECT_ERROR(kTimeout, "", other.InferAsync(brief).Get());
    EXPECT_ERROR(kTimeout, "", identity.Infer(Input0({1}), brief));
    EXPECT_ERROR(kTimeout, "", model.Lease({}, kBriefly).Infer(brief));
    EXPECT_ERROR(kTimeout, "", model.LeaseRing(2, {}, kBriefly));
    EXPECT_ERROR(kTimeout, "", model.Describe(kBriefly));
    EXPECT_ERROR(kTimeout, "", client_.ListModels(kBriefly));
    EXPECT_ERROR(kTimeout, "", sum.End(kBriefly));
    EXPECT_EQ(ExitStatus(InChild([&] { EXPECT_ERROR(kTimeout, "", model.Describe(kBriefly)); })),
              0);
  }
  Fill(io["INPUT0"], 2);
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 2));
  EXPECT_TRUE(Eventually([] { return Ask({"journal", "running_sums", "end"}) == "False True"; }));
}

TEST_F(PausedDaemon, WaitingForReadinessEnds) {
  const Pause pause;
  auto connecting = std::async(std::launch::async, [] { Connect({.wait = kBriefly}); });
  EXPECT_ERROR(kTimeout, "no answer", client_.GetModel("slow", {.wait = kBriefly}));
  EXPECT_ERROR(kTimeout, "", connecting.get());
}

TEST_F(PausedDaemon, CancelDoesNotWaitForIt) {
  const Model model = Load("slow");
  const Io blocking = model.Lease();
  const Io other = model.Lease();
  const Pause pause;
  std::stop_source stop;
  auto waiting =
      std::async(std::launch::async, [&] { blocking.Infer({.cancel = stop.get_token()}); });
  const Future future = other.InferAsync({.cancel = stop.get_token()});
  EXPECT_EQ(waiting.wait_for(kBriefly), std::future_status::timeout);
  stop.request_stop();
  EXPECT_ERROR(kCancelled, "", waiting.get());
  EXPECT_ERROR(kCancelled, "no answer", future.Get());
}

TEST_F(PausedDaemon, LeaseThatComesTooLateIsReleased) {
  {
    const Pause pause;
    EXPECT_ERROR(kTimeout, "the timeout of 30ms passed", client_.Lease(kMiB, {}, kBriefly));
  }
  client_.Ready();
  EXPECT_TRUE(Eventually([&] { return client_.ListLeases().empty(); }));
}

TEST_F(SharedLease, ThreadsThatTimeOutAndAreInterruptedNeverDeadlock) {
  struct sigaction interrupt{};
  interrupt.sa_handler = [](int) {};
  sigaction(SIGUSR1, &interrupt, nullptr);
  const Io io = Load("slow").Lease();
  std::atomic<int> running = 3;
  const auto loop = [&](int32_t thread) {
    for (int32_t frame = 0; frame < 60; ++frame) {
      const InferOptions options{.timeout = std::chrono::milliseconds(frame % 6),
                                 .parameters = {{"delay_ms", 2}}};
      io.Reshape({{"INPUT0", {4}}});
      EXPECT_EQ(io["INPUT0"].MutableValues<int32_t>().size(), 4);
      try {
        thread == 0 ? io.InferAsync(options).Get() : io.Infer(options);
      } catch (const Error& error) {
        EXPECT_EQ(error.reason(), Reason::kTimeout) << error.what();
      }
    }
    --running;
  };
  std::array threads{std::jthread(loop, 0), std::jthread(loop, 1), std::jthread(loop, 2)};
  EXPECT_TRUE(Eventually([&] {
    for (std::jthread& thread : threads) {
      pthread_kill(thread.native_handle(), SIGUSR1);
    }
    return running == 0;
  }));
  Fill(io["INPUT0"], 7);
  EXPECT_EQ(Output0(io.Infer()), Ints(4, 7));
}

}  // namespace
}  // namespace tensorlease::test
