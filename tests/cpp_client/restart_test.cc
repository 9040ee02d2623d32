// The daemon going and coming, and its limits.
#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

class Restarts : public WithClient {
 protected:
  Restarts() {
    client_ = Connect({.name = "test", .pool_idle = kForever, .reconnect_wait = kPatiently});
  }
};

// A session may have 2 leases and 3,000,000 bytes.
using WithLimits = WithClient;

int32_t AddTerm(const Sequence& sequence, int32_t term) {
  return Output0(sequence.Infer(Input0({term})))[0];
}

// Returns once the client knows that its daemon has gone.
void AwaitAbsence(const Client& client) {
  EXPECT_TRUE(Eventually([&] {
    const Error error = Thrown([&] { client.ListModels(kBriefly); });
    return std::string(error.what()).ends_with("was away");
  }));
}

TEST_F(Restarts, IdleClientResumesWithItsPointersRingsAndSequences) {
  const Model model = Load("slow");
  const Io io = model.Lease();
  const Ring ring = model.LeaseRing(1);
  const auto input = io["INPUT0"].MutableValues<int32_t>();
  const Sequence sum = Load("running_sum").OpenSequence();
  int32_t steps = AddTerm(sum, 1);
  for (const char* ending : {"kill_daemon", "hand_over"}) {
    Ask({ending});
    Ask({"start_daemon"});
    Ask({"await_resumption"});
    EXPECT_EQ(AddTerm(sum, 1), ++steps);
    std::ranges::fill(input, steps);
    EXPECT_EQ(Output0(io.Infer()), Ints(4, steps));
    const Io slot = ring.Acquire();
    slot.Write("INPUT0", IntTensor(Ints(4, -steps)));
    EXPECT_EQ(Output0(slot.Infer()), Ints(4, -steps));
  }
}

TEST_F(Restarts, TextThatIsNotUtf8KeepsNoClientFromResuming) {
  client_ = Connect({.name = "caf\xE9", .reconnect_wait = kPatiently});
  const Model model = Load("running_sums");
  for (const char* id : {"caf\xE9", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82z"}) {
    EXPECT_ERROR(kInvalidRequest, "must be UTF-8", model.OpenSequence({.id = id}));
  }
  const Sequence kept = model.OpenSequence({.id = "caf\xC3\xA9 \xE2\x82\xAC \xF0\x9F\x98\x80"});
  Ask({"kill_daemon"});
  Ask({"start_daemon"});
  Ask({"await_resumption"});
  EXPECT_EQ(AddTerm(model.OpenSequence(), 3), 3);
}

TEST_F(Restarts, HandOversCostABusyClientNoErrorAndNoStep) {
  const Model echo = Load("identity_int32");
  const Sequence sum = Load("running_sum").OpenSequence();
  std::atomic<int32_t> echoes = 0;
  std::atomic<int32_t> steps = 0;
  const std::jthread blocking([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++echoes) {
      ASSERT_EQ(Output0(echo.Infer(Input0({echoes}))), Ints{echoes});
    }
  });
  const std::jthread pipelined([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const Future first = sum.InferAsync(Input0({1}));
      const Future second = sum.InferAsync(Input0({2}));
      ASSERT_EQ(Output0(first.Get()), Ints{steps + 1});
      ASSERT_EQ(Output0(second.Get()), Ints{steps += 3});
    }
  });
  const auto await_progress = [&] {
    EXPECT_TRUE(Eventually([&, echoed = echoes.load(), stepped = steps.load()] {
      return echoes > echoed + 1 && steps > stepped + 3;
    }));
  };
  for (int round = 0; round < 3; ++round) {
    await_progress();
    Ask({"hand_over"});
    Ask({"start_daemon"});
  }
  await_progress();
}

TEST_F(Restarts, CallWaitsForTheNextDaemonWithinItsBounds) {
  const Model model = Load("slow");
  const Client hasty = Connect({.reconnect_wait = Duration::zero()});
  const Io io = model.Lease();
  Ask({"hand_over"});
  AwaitAbsence(client_);
  EXPECT_ERROR(kDaemonUnavailable, "", hasty.Ready());
  EXPECT_ERROR(kTimeout, "", io.Infer({.timeout = kBriefly}));
  EXPECT_ERROR(kTimeout, "", client_.Lease(kMiB, {}, kBriefly));

  std::stop_source stop;
  auto cancelled = std::async(std::launch::async, [&] { io.Infer({.cancel = stop.get_token()}); });
  auto patient = std::async(
      std::launch::async, [&] { return model.Infer(Input0(Ints(4, 5)), {.timeout = kPatiently}); });
  EXPECT_EQ(patient.wait_for(kBriefly), std::future_status::timeout);
  stop.request_stop();
  EXPECT_ERROR(kCancelled, "", cancelled.get());
  Ask({"start_daemon"});
  EXPECT_EQ(Output0(patient.get()), Ints(4, 5));
}

TEST_F(Restarts, ResumingReleasesWhatWasLetGoAndLosesWhatIsMissing) {
  const RawLease kept = client_.Lease(1);
  const RawLease missing = client_.Lease(1);
  const RawLease let_go = client_.Lease(1);
  const auto view = missing.Whole().MutableValues<uint8_t>();
  view[0] = 7;
  let_go.Whole().Share();  // So that the pool will not take it.
  const std::string pooled = client_.Lease(1).info().path;
  Ask({"kill_daemon"});
  let_go.Release();
  std::filesystem::remove(missing.info().path);
  std::filesystem::remove(pooled);
  Ask({"start_daemon"});

  const std::vector<LeaseInfo> leases = client_.ListLeases();
  ASSERT_EQ(leases.size(), 1);
  EXPECT_EQ(leases[0].id, kept.info().id);
  EXPECT_ERROR(kLeaseLost, "", missing.Whole().MutableBytes());
  EXPECT_EQ(view[0], 7);
  EXPECT_NE(client_.Lease(1).info().path, pooled);
}

TEST_F(Restarts, StopAndStartLosesLeasesAndSequencesButNotModels) {
  const Model model = Load("slow");
  const Model sums = Load("running_sums");
  const Io io = model.Lease();
  const Ring ring = model.LeaseRing(1);
  const Sequence begun = sums.OpenSequence();
  const Sequence unbegun = sums.OpenSequence();
  io.Write("INPUT0", IntTensor(Ints(4, 3)));
  const Tensor output = io.Infer()["OUTPUT0"];
  AddTerm(begun, 1);
  model.Infer(Input0(Ints(4, 4)));
  Ask({"stop_daemon"});
  auto waiting = std::async(std::launch::async, [&] { return model.Infer(Input0(Ints(4, 5))); });
  Ask({"start_daemon"});

  EXPECT_EQ(Output0(waiting.get()), Ints(4, 5));
  EXPECT_ERROR(kLeaseLost, "stopped and started", io["INPUT0"]);
  EXPECT_ERROR(kLeaseLost, "stopped and started", io.Infer());
  EXPECT_EQ(Output0(ring.Acquire().Infer()), Ints(4, 0));
  EXPECT_ERROR(kSequenceLost, "stopped and started", AddTerm(begun, 1));
  EXPECT_EQ(AddTerm(unbegun, 9), 9);
  // Its lease's id is by now another lease's.
  EXPECT_EQ(Output0(model.Infer({{"INPUT0", output}})), Ints(4, 3));
  EXPECT_EQ(Ask({"sessions"}), "test");
}

TEST_F(WithLimits, LeaseWaitsForWhatIsReleasedMeanwhile) {
  const Model model = Load("slow");
  const RawLease kept = client_.Lease(kMiB);
  const RawLease taken = client_.Lease(kMiB);
  auto waiting =
      std::async(std::launch::async, [&] { return model.Lease({}, kForever, kPatiently); });
  EXPECT_TRUE(Eventually([] { return AskNumber({"waiting"}) == 1; }));
  // This takes as long as a lease without `wait` is given.
  EXPECT_ERROR(kQuotaExceeded, "", client_.Lease(1));
  taken.Release();
  EXPECT_EQ(waiting.get().leases().size(), 1);
}

}  // namespace
}  // namespace tensorlease::test
