// Model::Infer: types, shapes, outputs and options.
#include <algorithm>
#include <array>
#include <limits>

#include "harness.h"

namespace tensorlease::test {
namespace {

using namespace std::string_literals;

class Infer : public WithClient {
 protected:
  template <typename T>
  void ExpectRoundTrip(const std::string& model, std::array<T, 2> values) {
    const Tensor output = Load(model).Infer({{"INPUT0", Tensor(values, {2})}})["OUTPUT0"];
    EXPECT_EQ(output.shape(), Shape{2}) << model;
    EXPECT_TRUE(std::ranges::equal(output.Values<T>(), values)) << model;
  }

  template <typename T>
  void ExpectLimitsSurvive(const std::string& model) {
    ExpectRoundTrip<T>(model, {std::numeric_limits<T>::lowest(), std::numeric_limits<T>::max()});
  }
};

TEST_F(Infer, EveryTypeSurvives) {
  ExpectLimitsSurvive<bool>("identity_bool");
  ExpectLimitsSurvive<uint8_t>("identity_uint8");
  ExpectLimitsSurvive<uint16_t>("identity_uint16");
  ExpectLimitsSurvive<uint32_t>("identity_uint32");
  ExpectLimitsSurvive<uint64_t>("identity_uint64");
  ExpectLimitsSurvive<int8_t>("identity_int8");
  ExpectLimitsSurvive<int16_t>("identity_int16");
  ExpectLimitsSurvive<int32_t>("identity_int32");
  ExpectLimitsSurvive<int64_t>("identity_int64");
  ExpectLimitsSurvive<float>("identity_fp32");
  ExpectLimitsSurvive<double>("identity_fp64");
  ExpectRoundTrip<Fp16>("identity_fp16", {{{0x3c00}, {0xfbff}}});
  ExpectRoundTrip<Bf16>("identity_bf16", {{{0x3f80}, {0xff7f}}});
}

TEST_F(Infer, BadLengthPrefixIsAClearError) {
  const std::string bytes = "\x09\0\0\0abc"s;
  const Tensor bad = Tensor::FromBytes(DataType::kBytes, {1}, std::as_bytes(std::span(bytes)));
  EXPECT_ERROR(kTensorMismatch, "length prefix", bad.ToStrings());
  EXPECT_ERROR(kTensorMismatch, "INPUT0", Load("identity_bytes").Infer({{"INPUT0", bad}}));
}

TEST_F(Infer, EmptyTensorsAndScalarsWork) {
  const Tensor empty = Load("echo").Infer(Input0({}))["OUTPUT0"];
  EXPECT_EQ(empty.shape(), Shape{0});
  EXPECT_TRUE(empty.Values<int32_t>().empty());

  const Tensors no_strings{{"INPUT0", Tensor::FromStrings({}, {0})}};
  EXPECT_TRUE(Load("identity_bytes").Infer(no_strings)["OUTPUT0"].ToStrings().empty());

  const std::vector<float> scalars{1.5F, 2.5F};
  const Result result = Load("scalar").Infer({{"INPUT0", {scalars, {2, 1}}}});
  EXPECT_EQ(result["OUTPUT0"].ToVector<float>(), scalars);
}

TEST_F(Infer, ReturnsOnlyTheOutputsAskedFor) {
  const Result result =
      Load("optional").Infer(Input0({1, 2, 3, 4}), {.outputs = {{.name = "OUTPUT1"}}});
  EXPECT_EQ(result.outputs.size(), 1);
  EXPECT_ERROR(kTensorUnknown, "it has 'OUTPUT1'", result["OUTPUT0"]);
}

TEST_F(Infer, RoomFollowsTheOutputsOfALeaseThatHasNoSlicesForThem) {
  const Io io = Load("detector").Lease();
  io.Write("COUNT", IntTensor({20'000}));
  EXPECT_FALSE(io.Infer()["BOXES"].lease_id());
  const Tensor boxes = io.Infer()["BOXES"];
  EXPECT_TRUE(boxes.lease_id());
  io.Write("COUNT", IntTensor({1}));
  EXPECT_FALSE(io.Infer()["BOXES"].lease_id()) << "a small output keeps no lease";
  EXPECT_EQ(boxes.Values<float>()[79'999], 79'999.F);
}

TEST_F(Infer, ResultsAreTheCallersForGood) {
  constexpr int kLarge = 100'000;
  Ask({"add_identity", "cpp_large", "INT32", std::to_string(kLarge)});
  const Model large = client_.GetModel("cpp_large");
  const Model small = Load("optional");
  EXPECT_FALSE(large.Infer(Input0(Ints(kLarge)))["OUTPUT0"].lease_id()) << "no size is known yet";
  std::vector<View<const int32_t>> kept;
  for (int32_t round = 0; round < 3; ++round) {
    const Tensor in_lease = large.Infer(Input0(Ints(kLarge, round)))["OUTPUT0"];
    const Tensor copied = small.Infer(Input0(Ints(4, round)))["OUTPUT0"];
    EXPECT_TRUE(in_lease.lease_id());
    EXPECT_FALSE(copied.lease_id());
    kept.push_back(in_lease.Values<int32_t>());
    kept.push_back(copied.Values<int32_t>());
  }
  client_.Close();
  Ask({"await_nothing_left"});
  for (size_t index = 0; index < kept.size(); ++index) {
    EXPECT_EQ(std::ranges::count(kept[index], index / 2), kept[index].size());
  }
}

TEST_F(Infer, OptionsReachTheModelAndParametersComeBack) {
  const std::string traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
  const Parameters sent{{"flag", true}, {"count", -7}, {"ratio", 0.5}, {"text", "héllo"}};
  Result result = Load("echo").Infer(Input0({1}), {.timeout = std::chrono::minutes(1),
                                                   .id = "frame-1",
                                                   .priority = 2,
                                                   .queue_timeout = std::chrono::minutes(1),
                                                   .parameters = sent,
                                                   .traceparent = traceparent,
                                                   .tracestate = "a=b"});
  EXPECT_EQ(result.id, "frame-1");
  EXPECT_EQ(result.parameters["seen_id"], Parameter("frame-1"));
  EXPECT_EQ(result.parameters["seen_priority"], Parameter(2));
  EXPECT_EQ(result.parameters["traceparent"], Parameter(traceparent));
  EXPECT_EQ(result.parameters["tracestate"], Parameter("a=b"));
  for (const auto& [name, value] : sent) {
    EXPECT_EQ(result.parameters[name], value) << name;
  }
}

TEST_F(Infer, BadInputNamesItsCauseAndCostsNothing) {
  const Model model = Load("optional");
  const Tensors floats{{"INPUT0", {std::vector<float>(4), {4}}}};
  EXPECT_ERROR(kTensorMismatch, "expected INT32, got FP32", model.Infer(floats));
  EXPECT_EQ(Thrown([&] { model.Infer(floats); }).tensor(), "INPUT0");
  EXPECT_ERROR(kTensorMismatch, "INPUT0", model.Infer(Input0({1, 2, 3})));
  EXPECT_ERROR(kTensorMismatch, "INPUT0", model.Infer({}));
  EXPECT_ERROR(kTensorUnknown, "TYPO", model.Infer({{"TYPO", IntTensor(Ints(4))}}));
  EXPECT_ERROR(kTensorUnknown, "TYPO", model.Infer(Input0(Ints(4)), {.outputs = {{"TYPO"}}}));
  EXPECT_ERROR(kModelUnavailable, "no_such_model", client_.GetModel("no_such_model"));
  EXPECT_ERROR(kTimeout, "before", model.Infer(Input0(Ints(4)), {.timeout = Duration(0)}));
  EXPECT_ERROR(kLimitExceeded, "64 MiB",
               model.Infer(Input0(Ints(4)), {.parameters = {{"a", std::string(65 << 20, 'x')}}}));
  EXPECT_EQ(Ask({"journal", "optional", "event"}), "");
  EXPECT_EQ(Output0(model.Infer(Input0(Ints(4, 1)))), Ints(4, 1));
}

TEST_F(Infer, ModelsFailureCarriesItsWordsAndOutcome) {
  const Error error = Thrown([&] { Load("moody").Infer(Input0({-1})); });
  EXPECT_EQ(error.reason(), Reason::kModelFailed);
  EXPECT_EQ(ToString(error.reason()), "MODEL_FAILED");
  EXPECT_EQ(error.outcome(), Outcome::kRan);
  EXPECT_FALSE(error.retryable());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "-1 is negative", error.upstream_message());
}

TEST(Tensors, RefuseWhatCannotBe) {
  const Ints values(4);
  const Tensor borrowed(values, {2, 2});
  EXPECT_EQ(borrowed.Values<int32_t>().data(), values.data());
  EXPECT_ERROR(kTensorMismatch, "takes 20 bytes, but 16", Tensor(values, {5}));
  EXPECT_ERROR(kTensorMismatch, "negative", Tensor(values, {-4}));
  EXPECT_ERROR(kTensorMismatch, "too large", Tensor(values, {int64_t{1} << 62, 4}));
  EXPECT_ERROR(kTensorMismatch, "takes 2 strings, but 1", Tensor::FromStrings({"a"}, {2}));
  EXPECT_ERROR(kTensorMismatch, "cannot be used as FP32", borrowed.Values<float>());
  EXPECT_ERROR(kTensorMismatch, "cannot be used as BYTES", borrowed.ToStrings());
  EXPECT_ERROR(kInvalidRequest, "read-only", borrowed.MutableValues<int32_t>());
  EXPECT_ERROR(kInvalidRequest, "host memory", borrowed.DevicePointer());
  EXPECT_ERROR(kInvalidRequest, "empty", Tensor().shape());
}

}  // namespace
}  // namespace tensorlease::test
