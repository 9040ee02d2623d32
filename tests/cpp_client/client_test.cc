// Connecting, losing the daemon, and models as a whole.
#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>

#include "harness.h"

namespace tensorlease::test {
namespace {

using Connecting = WithClient;
using Models = WithClient;
using WithoutTriton = WithClient;

TEST_F(Connecting, ArgumentWinsOverTheEnvironment) {
  const std::string socket = std::getenv("TENSORLEASE_SOCKET");
  setenv("TENSORLEASE_SOCKET", (socket + ".none").c_str(), 1);
  EXPECT_TRUE(Connect({.socket = socket}).Ready());
  EXPECT_TRUE(Connect({.socket = "unix://" + socket}).Ready());
  EXPECT_ERROR(kDaemonUnavailable, socket + ".none", Connect({.wait = kBriefly}));
  EXPECT_TRUE(Thrown([] { Connect(); }).retryable());
  EXPECT_ERROR(kInvalidRequest, "too long", Connect({.socket = socket + std::string(100, 'x')}));
}

TEST_F(Connecting, SessionLastsAsLongAsItsHandlesButNotItsTensors) {
  Io io = Load("slow").Lease();
  client_ = {};
  io.Write("INPUT0", IntTensor(Ints(4, 8)));
  const Result result = io.Infer();
  EXPECT_EQ(Ask({"sessions"}), "test");
  io = {};
  Ask({"await_nothing_left"});
  EXPECT_EQ(Output0(result), Ints(4, 8));
}

TEST_F(Connecting, DeadDaemonFailsCallsAndLeavesMemoryMapped) {
  client_ = Connect({.reconnect_wait = kBriefly});
  const Model model = Load("slow");
  const Io io = model.Lease();
  const Io in_flight = model.Lease();
  io.Write("INPUT0", IntTensor(Ints(4, 6)));
  const Tensor output = io.Infer()["OUTPUT0"];
  const Gate gate;
  const Future future = in_flight.InferAsync({.parameters = gate.parameters()});
  gate.AwaitArrival();
  Ask({"kill_daemon"});

  const Error error = Thrown([&] { future.Get(); });
  EXPECT_EQ(error.reason(), Reason::kDaemonUnavailable);
  EXPECT_EQ(error.outcome(), Outcome::kUnknown);
  EXPECT_ERROR(kDaemonUnavailable, "may still be using", in_flight.Settle());
  in_flight.Write("INPUT0", IntTensor(Ints(4, 7)));
  EXPECT_ERROR(kDaemonUnavailable, "reconnect_wait", io.Infer());
  EXPECT_ERROR(kDaemonUnavailable, "reconnect_wait", client_.Lease(1));
  EXPECT_EQ(Thrown([&] { model.Infer(Input0(Ints(4))); }).outcome(), Outcome::kNotRun);
  gate.Open();
  EXPECT_EQ(output.ToVector<int32_t>(), Ints(4, 6));
  EXPECT_EQ(io["INPUT0"].ToVector<int32_t>(), Ints(4, 6));
}

TEST_F(WithoutTriton, ClientCanLeaseAndWaitForIt) {
  EXPECT_FALSE(client_.Ready());
  EXPECT_ERROR(kUpstreamUnavailable, "", client_.GetModel("echo"));
  EXPECT_ERROR(kUpstreamUnavailable, "", Connect({.wait = kBriefly}));
  const Tensor early = client_.Lease(4).Slice(DataType::kInt32, {1});
  early.CopyFrom(IntTensor({42}));

  auto model = std::async(std::launch::async,
                          [&] { return client_.GetModel("echo", {.wait = kPatiently}); });
  Ask({"start_triton"});
  EXPECT_TRUE(client_.Ready(kPatiently));
  EXPECT_EQ(Output0(model.get().Infer({{"INPUT0", early}})), Ints{42});
}

TEST_F(Models, AreDescribed) {
  const ModelInfo info = Load("shape_tensor").Describe();
  EXPECT_EQ(info.name, "shape_tensor");
  EXPECT_EQ(info.versions, std::vector<std::string>{"1"});
  EXPECT_EQ(info.max_batch_size, 4);
  ASSERT_EQ(info.inputs.size(), 2);
  EXPECT_EQ(info.inputs[0].datatype, DataType::kFp32);
  EXPECT_EQ(info.inputs[0].shape, (Shape{-1, -1}));
  EXPECT_TRUE(info.inputs[1].is_shape_tensor);
  EXPECT_EQ(info.outputs.at(0).name, "OUTPUT0");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "max_batch_size", info.config_json);
  EXPECT_TRUE(Load("optional").Describe().inputs.at(1).optional);
  EXPECT_TRUE(Load("repeat").Describe().decoupled);
  EXPECT_TRUE(Load("sees_text_id").Describe().stateful);
}

TEST_F(Models, HaveStatistics) {
  const std::string own = Load("echo").Statistics();
  Load("scalar");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "\"echo\"", own);
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "\"scalar\"", client_.GetModel("echo").Statistics());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "\"scalar\"", client_.Statistics());
}

TEST_F(Models, AreListedUnloadedAndLoadedWithAnOverride) {
  const std::string name = "cpp_controlled";
  const auto listed_ready = [&] {
    return std::ranges::any_of(client_.ListModels(), [&](const ModelEntry& entry) {
      return entry.name == name && entry.ready && entry.state == "READY";
    });
  };
  Ask({"add_identity", name, "INT32", "12345"});
  EXPECT_TRUE(listed_ready());
  std::string config = client_.GetModel(name).Describe().config_json;
  for (size_t at = 0; (at = config.find("12345")) != std::string::npos;) {
    config.replace(at, 5, "2");
  }

  client_.UnloadModel(name);
  EXPECT_TRUE(Eventually([&] { return !client_.ModelReady(name) && !listed_ready(); }));
  client_.LoadModel(name, {.config_json = config});
  EXPECT_TRUE(client_.ModelReady(name));
  EXPECT_EQ(Output0(client_.GetModel(name).Infer(Input0({1, 2}))), (Ints{1, 2}));
  EXPECT_ERROR(kUpstreamRejected, "no_such_model", client_.LoadModel("no_such_model"));
}

TEST_F(Models, TraceSettingsAreSetAndCleared) {
  Load("scalar");
  using Values = std::vector<std::string>;
  const Values usual = client_.GetTraceSettings().at("trace_rate");
  EXPECT_EQ(client_.UpdateTraceSettings({{"trace_rate", {"7"}}}, "scalar").at("trace_rate"),
            Values{"7"});
  EXPECT_EQ(client_.GetTraceSettings("scalar").at("trace_rate"), Values{"7"});
  EXPECT_EQ(client_.UpdateTraceSettings({{"trace_rate", {}}}, "scalar").at("trace_rate"), usual);
}

TEST_F(Models, NewLeaseFollowsAReloadThatNoRequestHasMet) {
  const std::string name = "cpp_retyped";
  Ask({"add_identity", name, "INT32", "2"});
  const Model model = client_.GetModel(name);
  EXPECT_EQ(model.Lease()["INPUT0"].datatype(), DataType::kInt32);
  Ask({"add_identity", name, "FP32", "2"});
  EXPECT_TRUE(Eventually([&] { return model.Lease()["INPUT0"].datatype() == DataType::kFp32; }));
}

}  // namespace
}  // namespace tensorlease::test
