// Forking, attaching and dying.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Forking = WithClient;
using Attaching = WithClient;

bool IsMapped(const std::string& path) {
  std::ostringstream maps;
  maps << std::ifstream("/proc/self/maps").rdbuf();
  return maps.str().find(path + '\n') != std::string::npos;
}

// One process waits here until another lets it go on.
class Baton {
 public:
  Baton() { EXPECT_EQ(pipe(ends_), 0); }

  void Pass() const { EXPECT_EQ(write(ends_[1], ".", 1), 1); }
  void Await() const {
    char ignored = 0;
    EXPECT_EQ(read(ends_[0], &ignored, 1), 1);
  }

 private:
  int ends_[2] = {-1, -1};
};

TEST_F(Forking, ChildConnectsAnewAndLeavesItsParentAlone) {
  Model model = Load("running_sum");
  Model echo = Load("identity_int32");
  Sequence sum = model.OpenSequence();
  Io io = model.Lease();
  Ring ring = model.LeaseRing(1);
  RawLease raw = client_.Lease(1);
  Future future = echo.InferAsync(Input0({9}));
  io.Write("INPUT0", IntTensor({5}));
  sum.Infer(io);

  EXPECT_EQ(ExitStatus(InChild([&] {
              EXPECT_ERROR(kSessionUnknown, "forked", io["INPUT0"]);
              EXPECT_ERROR(kSessionUnknown, "forked", io.Infer());
              EXPECT_ERROR(kSessionUnknown, "forked", ring.Acquire());
              EXPECT_ERROR(kSessionUnknown, "forked", raw.Whole());
              EXPECT_ERROR(kSessionUnknown, "forked", future.Get());
              EXPECT_ERROR(kSessionUnknown, "forked", sum.Infer(Input0({1})));
              EXPECT_EQ(Output0(echo.Infer(Input0({3}))), Ints{3});
              EXPECT_EQ(Ask({"sessions"}), "test test");
              io.Release();
              client_.Close();
              std::tie(model, echo, sum, io, ring, raw, future, client_) =
                  std::tuple<Model, Model, Sequence, Io, Ring, RawLease, Future, Client>();
            })),
            0);
  EXPECT_EQ(Output0(sum.Infer(io)), Ints{10});
  EXPECT_EQ(Output0(future.Get()), Ints{9});
}

TEST_F(Forking, ChildThatOnlyDropsItsClientSendsNothing) {
  RawLease lease = client_.Lease(1);
  const int64_t calls = AskNumber({"calls"});
  EXPECT_EQ(ExitStatus(InChild([&] {
              lease = {};
              client_ = {};
            })),
            0);
  EXPECT_EQ(AskNumber({"calls"}), calls);
  EXPECT_EQ(client_.ListLeases().size(), 1);
}

// Not for GCC 12's AddressSanitizer, whose own allocator can be left locked in the child.
TEST_F(Forking, WorksWhileOtherThreadsInfer) {
  const Model model = Load("identity_int32");
  const std::jthread busy([&model](const std::stop_token& stop) {
    for (int32_t value = 0; !stop.stop_requested(); ++value) {
      ASSERT_EQ(Output0(model.InferAsync(Input0({value})).Get()), Ints{value});
    }
  });
  for (int32_t child = 0; child < 20; ++child) {
    EXPECT_EQ(
        ExitStatus(InChild([&] { EXPECT_EQ(Output0(model.Infer(Input0({child}))), Ints{child}); })),
        0);
  }
}

TEST_F(Forking, ChildKeepsItsResultsAndNoneOfThePool) {
  const Model model = Load("slow");
  const auto run = [&model](int32_t value) {
    const Io io = model.Lease();
    io.Write("INPUT0", IntTensor(Ints(4, value)));
    return io.Infer();
  };
  Result inherited = run(1);
  const std::string pooled = client_.Lease(1 << 20).info().path;
  const Baton parent_went_on;
  const pid_t child = InChild([&] {
    parent_went_on.Await();
    EXPECT_EQ(Output0(inherited), Ints(4, 1));
    EXPECT_ERROR(kSessionUnknown, "forked", inherited["OUTPUT0"].MutableBytes());
    EXPECT_FALSE(IsMapped(pooled));
  });
  inherited = {};
  run(2);
  parent_went_on.Pass();
  EXPECT_EQ(ExitStatus(child), 0);
  EXPECT_TRUE(IsMapped(pooled));
}

TEST_F(Forking, KilledClientLeavesNothingThoughItsChildLives) {
  Load("slow");
  client_.Close();
  const Gate gate;
  const Baton ready;
  const Baton done;
  const pid_t victim = InChild([&] {
    const Io io = Connect().GetModel("slow").Lease();
    io.InferAsync({.parameters = gate.parameters()});
    InChild([&] { done.Await(); });
    ready.Pass();
    pause();
  });
  ready.Await();
  gate.AwaitArrival();
  kill(victim, SIGKILL);
  ExitStatus(victim);
  gate.Open();
  Ask({"await_nothing_left"});
  done.Pass();
  EXPECT_EQ(AskNumber({"files"}), 0);
}

TEST_F(Attaching, AnotherProcessFillsAnInput) {
  const Model model = Load("simple");
  Io io = model.Lease();
  io.Write("INPUT0", IntTensor(Ints(16, 10), {1, 16}));
  const std::string handle = io["INPUT1"].Share();
  EXPECT_EQ(ExitStatus(InChild(
                [&] { Attach(" " + handle + "\r\n").CopyFrom(IntTensor(Ints(16, 3), {1, 16})); })),
            0);
  EXPECT_EQ(Output0(io.Infer()), Ints(16, 13));
}

TEST_F(Attaching, SharedLeaseNeverReturnsToThePool) {
  const std::string handle = client_.Lease(8).Whole().Share();
  EXPECT_TRUE(client_.ListLeases().empty());
  EXPECT_TRUE(Eventually([] { return AskNumber({"files"}) == 0; }));
  EXPECT_ERROR(kLeaseUnknown, "has ended", Attach(handle));
}

TEST_F(Attaching, BadHandleIsRefused) {
  const RawLease lease = client_.Lease(8);
  const std::string start = "tensorlease-1 " + lease.info().path;
  EXPECT_EQ(Attach(start + " 0 8 INT32 2").shape(), Shape{2});
  for (const std::string& handle :
       {std::string(), start, start + " 0 8 INT32 3", start + " -4 8 INT32 2",
        start + " 1 8 INT32 2", start + " 0 8 INT33 2", start + " 0 8 INT32 2 x",
        start + "/../x 0 8 INT32 2"}) {
    EXPECT_ERROR(kInvalidRequest, "is not a handle", Attach(handle));
  }
  EXPECT_ERROR(kLeaseLost, "it has only", Attach(start + " 1073741824 8 INT32 2"));
  EXPECT_ERROR(kInvalidRequest, "host lease", IntTensor({1}).Share());
}

}  // namespace
}  // namespace tensorlease::test
