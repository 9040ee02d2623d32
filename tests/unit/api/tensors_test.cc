#include <gtest/gtest.h>

#include "../broker/fake_memory.h"
#include "../broker/models.h"
#include "api/checks.h"
#include "api/native/layout.h"
#include "upstream/catalogue.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

TEST(Layout, TensorsAreAlignedForTheirMemory) {
  const Model model = ModelFromText(R"(
      max_batch_size: 4
      inputs { name: "a" datatype: DATA_TYPE_UINT8 shape: [-1, 5] }
      inputs { name: "b" datatype: DATA_TYPE_UINT8 shape: [-1, 5] }
      outputs { name: "c" datatype: DATA_TYPE_FP32 shape: [-1, 1] }
      outputs { name: "d" datatype: DATA_TYPE_FP32 shape: [-1, 1] })");
  const auto spec = FromText<v1::LayoutSpec>(R"(
      tensors { name: "a" shape: [3, 5] placement { memory: MEMORY_KIND_CUDA } }
      tensors { name: "b" placement { memory: MEMORY_KIND_CUDA } })");

  const v1::Layout layout = PlanLayout(spec, model).value();

  EXPECT_EQ(layout.inputs(1).slice().offset(), 256);
  EXPECT_EQ(layout.parts(0).byte_size(), 256 + 15);
  EXPECT_EQ(layout.outputs(1).part(), 1);
  EXPECT_EQ(layout.outputs(1).slice().offset(), 64);
  EXPECT_EQ(layout.parts(1).byte_size(), 64 + 12);
}

TEST(Strings, PrefixesAreFoundAcrossReadWindows) {
  std::string packed;
  constexpr uint32_t kCount = 500;
  for (uint32_t length = 0; length < kCount; ++length) {
    packed.append(reinterpret_cast<const char*>(&length), sizeof length).append(length, '\xff');
  }
  FakeMemory memory({});
  const auto backing = memory.Allocate({.byte_size = packed.size() + 100}).value();
  ASSERT_TRUE(backing->Write(7, packed));
  v1::Tensor tensor;
  tensor.add_shape(kCount);
  tensor.mutable_slice()->set_offset(7);

  tensor.mutable_slice()->set_byte_size(packed.size() + 50);
  EXPECT_EQ(MeasureStrings(tensor, *backing).value(), packed.size());
  tensor.mutable_slice()->set_byte_size(packed.size() - 1);
  EXPECT_EQ(MeasureStrings(tensor, *backing).error().reason(), v1::REASON_TENSOR_MISMATCH);
}

// Only TensorRT, on a GPU, has such inputs.
TEST(Inputs, OneInANonLinearFormatKeepsItsPadding) {
  const Model model = DescribeModel(FromText<inference::ModelConfig>(R"(
      input { name: "padded" data_type: TYPE_UINT8 dims: 3 is_non_linear_format_io: true }
      input { name: "linear" data_type: TYPE_UINT8 dims: 3 })"),
                                    {});
  auto request = FromText<v1::InferRequest>(R"(
      inputs { name: "padded" shape: 3 slice { byte_size: 32 } }
      inputs { name: "linear" shape: 3 slice { byte_size: 32 } })");

  ASSERT_TRUE(CheckAgainstModel(request, model, /*streaming=*/false));
  NormaliseRequest(request, model);

  EXPECT_EQ(request.inputs(0).slice().byte_size(), 32);
  EXPECT_EQ(request.inputs(1).slice().byte_size(), 3);
}

}  // namespace
}  // namespace tensorlease::daemon
