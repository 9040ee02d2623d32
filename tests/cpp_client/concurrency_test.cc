// Futures, threads, rings, and requests that are given up.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Futures = WithClient;
using Abandoned = WithClient;
using Rings = WithClient;
using Threads = WithClient;

// How often the library's thread has gone to sleep.
int64_t LibraryThreadSleeps() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(thread.path() / "status");
    std::string word;
    if (status >> word >> word && word == "tensorlease") {
      while (status >> word && word != "voluntary_ctxt_switches:") {
      }
      status >> word;
      return std::stoll(word);
    }
  }
  throw std::runtime_error("the library has no thread");
}

TEST_F(Futures, ManyInFlightEachGetTheirOwnAnswer) {
  const Model model = Load("identity_int32");
  std::vector<Future> futures;
  futures.reserve(200);
  for (int32_t index = 0; index < 200; ++index) {
    futures.push_back(model.InferAsync(Input0({index})));
  }
  for (int32_t index = 199; index >= 0; --index) {
    EXPECT_EQ(Output0(futures[index].Get()), Ints{index});
  }
  EXPECT_ERROR(kInvalidRequest, "taken already", futures[0].Get());
}

TEST_F(Futures, RequestLargerThanTheSocketsBufferIsSent) {
  const Io io =
      Load("identity_int32").Lease({.shapes = {{"INPUT0", {1}}}, .without_room = {"INPUT0"}});
  const Ints values(200'000, 7);
  io.Write("INPUT0", IntTensor(values));
  const Future first = io.InferAsync();
  const Future second = io.InferAsync();
  EXPECT_TRUE(Output0(io.Infer()) == values);
  EXPECT_TRUE(Output0(first.Get()) == values);
  EXPECT_TRUE(Output0(second.Get()) == values);
}

TEST_F(Futures, SlowRequestHoldsUpNoOther) {
  const Model echo = Load("identity_int32");
  const Gate gate;
  const Future slow =
      Load("slow").InferAsync(Input0(Ints(4, 9)), {.parameters = gate.parameters()});
  gate.AwaitArrival();
  EXPECT_EQ(Output0(echo.Infer(Input0({1}))), Ints{1});
  EXPECT_EQ(Output0(echo.InferAsync(Input0({2})).Get()), Ints{2});
  EXPECT_FALSE(slow.Wait(kBriefly));
  gate.Open();
  EXPECT_TRUE(slow.Wait());
  EXPECT_EQ(Output0(slow.Get()), Ints(4, 9));
}

TEST_F(Futures, DroppedOneGivesItsLeaseBack) {
  const Gate gate;
  Load("strings").InferAsync({{"INPUT0", Tensor::FromStrings({std::string(8000, 'x')}, {1})}},
                             {.parameters = gate.parameters()});
  gate.AwaitArrival();
  const uint64_t inputs_lease = client_.ListLeases().at(0).id;
  gate.Open();
  std::vector<RawLease> others;
  EXPECT_TRUE(
      Eventually([&] { return others.emplace_back(client_.Lease(1)).info().id == inputs_lease; }));
}

TEST_F(Futures, QueueTimeoutShedsARequestUnsent) {
  const Model model = Load("counter");
  const Gate gate;
  std::vector<Future> held;
  held.reserve(100);
  for (int index = 0; index < 100; ++index) {
    held.push_back(model.InferAsync(Input0({0}), {.parameters = gate.parameters()}));
  }
  const Error error =
      Thrown([&] { model.InferAsync(Input0({0}), {.queue_timeout = kBriefly}).Get(); });
  EXPECT_EQ(error.reason(), Reason::kOverloaded);
  EXPECT_EQ(error.outcome(), Outcome::kNotRun);
  EXPECT_TRUE(error.retryable());
}

TEST_F(Abandoned, NextRequestWaitsUntilTheLastHasSettled) {
  const Io io = Load("slow").Lease();
  const Gate gate;
  const Error error = gate.Abandon([&](const InferOptions& options) { io.Infer(options); });
  EXPECT_EQ(error.reason(), Reason::kCancelled);
  EXPECT_EQ(error.outcome(), Outcome::kUnknown);
  EXPECT_FALSE(io.Settle(kBriefly));
  EXPECT_ERROR(kTimeout, "earlier request", io.Infer({.timeout = kBriefly}));

  std::atomic<bool> opened = false;
  const std::jthread opener([&] {
    io.Settle(kBriefly);
    opened = true;
    gate.Open();
  });
  io.Infer();
  EXPECT_TRUE(opened);
  EXPECT_TRUE(io.Settle(Duration(0)));
}

TEST_F(Abandoned, FutureIsCancelledByItselfOrByItsToken) {
  const Model model = Load("slow");
  const Gate gate;
  std::stop_source stop;
  const InferOptions options{.cancel = stop.get_token(), .parameters = gate.parameters()};
  const Future first = model.InferAsync(Input0(Ints(4)), options);
  const Future second = model.InferAsync(Input0(Ints(4)), options);
  first.Cancel();
  EXPECT_ERROR(kCancelled, "", first.Get());
  EXPECT_FALSE(second.Wait(kBriefly));
  stop.request_stop();
  EXPECT_ERROR(kCancelled, "", second.Get());
  EXPECT_ERROR(kCancelled, "before it was sent", model.Infer(Input0(Ints(4)), options));
}

TEST_F(Rings, SlotComesBackOnlyWhenTritonAndTheCallerHaveFinished) {
  const Model model = Load("slow");
  const Ring ring = model.LeaseRing(1);
  const Gate gate;
  Io slot = ring.Acquire();
  slot.Write("INPUT0", IntTensor(Ints(4, 5)));
  EXPECT_ERROR(kTimeout, "no slot", ring.Acquire(kBriefly));

  const Future future = slot.InferAsync({.parameters = gate.parameters()});
  slot = {};
  EXPECT_ERROR(kTimeout, "no slot", ring.Acquire(kBriefly));

  gate.Open();
  View<const int32_t> view = future.Get()["OUTPUT0"].Values<int32_t>();
  EXPECT_ERROR(kTimeout, "no slot", ring.Acquire(kBriefly));
  EXPECT_EQ(view[0], 5);

  view = {};
  EXPECT_TRUE(ring.Acquire(Duration(0)));
  EXPECT_ERROR(kInvalidRequest, "at least one", model.LeaseRing(0));
}

TEST_F(Rings, SlotOutlivesItsRing) {
  const Io slot = Load("slow").LeaseRing(2).Acquire();
  slot.Write("INPUT0", IntTensor(Ints(4, 3)));
  EXPECT_EQ(Output0(slot.Infer()), Ints(4, 3));
}

TEST_F(Threads, OneClientServesMany) {
  const Model model = Load("identity_int32");
  const Ring ring = model.LeaseRing(3, {.shapes = {{"INPUT0", {1}}, {"OUTPUT0", {1}}}});
  std::vector<std::jthread> threads;
  threads.reserve(16);
  for (int32_t thread = 0; thread < 16; ++thread) {
    threads.emplace_back([&, thread] {
      for (int32_t value = thread * 1000; value < (thread * 1000) + 30; ++value) {
        const Ints values(1 + (value % 7), value);
        EXPECT_EQ(Output0(model.Infer(Input0(values))), values);
        EXPECT_EQ(Output0(model.InferAsync(Input0(values)).Get()), values);
        const Io slot = ring.Acquire();
        slot["INPUT0"].MutableValues<int32_t>()[0] = value;
        EXPECT_EQ(Output0(slot.Infer()), Ints{value});
      }
    });
  }
}

TEST_F(Threads, CallerReadsItsOwnReply) {
  const Model model = Load("identity_int32");
  model.Infer(Input0({0}));
  const int64_t sleeps = LibraryThreadSleeps();
  for (int32_t frame = 0; frame < 200; ++frame) {
    model.Infer(Input0({frame}));
  }
  EXPECT_LE(LibraryThreadSleeps() - sleeps, 5);
}

TEST_F(Threads, CloseWakesThoseWhoWait) {
  const Model model = Load("slow");
  const Gate gate;
  const Future future = model.InferAsync(Input0(Ints(4)), {.parameters = gate.parameters()});
  const Gate second_gate;
  const std::jthread closer([&] {
    second_gate.AwaitArrival();
    client_.Close();
  });
  EXPECT_ERROR(kCancelled, "closed",
               model.Infer(Input0(Ints(4)), {.parameters = second_gate.parameters()}));
  EXPECT_ERROR(kCancelled, "closed", future.Get());
  EXPECT_ERROR(kSessionUnknown, "closed", model.Infer(Input0(Ints(4))));
}

}  // namespace
}  // namespace tensorlease::test
