#include "broker/sequence_end.h"

#include <algorithm>

#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/arithmetic.h"
#include "broker/tensor_size.h"

namespace tensorlease::daemon {
namespace {

uint64_t ZerosFor(const v1::Tensor& input) {
  const uint64_t empty_strings = Multiply(ElementCount(ShapeOf(input)), sizeof(uint32_t));
  return FixedByteSize(input.datatype(), ShapeOf(input)).value_or(empty_strings);
}

uint64_t ZerosFor(const v1::InferRequest& outline) {
  uint64_t total = 0;
  for (const v1::Tensor& input : outline.inputs()) {
    total = Add(total, ZerosFor(input));
  }
  return total;
}

void ShrinkOpenDimensions(v1::InferRequest& outline, const Model& model) {
  for (v1::Tensor& input : *outline.mutable_inputs()) {
    const v1::TensorSpec& spec = *model.FindInput(input.name()).value();
    for (int axis = 0; axis < std::min(input.shape_size(), spec.shape_size()); ++axis) {
      if (spec.shape(axis) < 0 && !spec.is_shape_tensor()) {
        input.set_shape(axis, 1);
      }
    }
  }
}

}  // namespace

v1::InferRequest OutlineOf(const v1::InferRequest& step, const Model& model) {
  v1::InferRequest outline;
  outline.set_model(step.model());
  outline.set_version(step.version());
  outline.set_sequence_end(true);
  for (const v1::Tensor& input : step.inputs()) {
    // A relayed step may name anything.
    const auto spec = model.FindInput(input.name());
    if (!spec) {
      continue;
    }
    v1::Tensor& kept = *outline.add_inputs();
    kept.set_name(input.name());
    kept.set_datatype(input.datatype());
    *kept.mutable_shape() = input.shape();
    if ((*spec)->is_shape_tensor() && input.has_data()) {
      kept.set_data(input.data());
    }
  }
  // The shapes that the model last took are the safest, but the zeros are made on the loop.
  if (ZerosFor(outline) > kMaxChunkBytes) {
    ShrinkOpenDimensions(outline, model);
  }
  return outline;
}

Result<> FillWithZeros(v1::InferRequest& outline) {
  if (ZerosFor(outline) > kMaxRequestBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "its inputs take {}, which is too much to send inline",
                FormatBytes(ZerosFor(outline)));
  }
  for (v1::Tensor& input : *outline.mutable_inputs()) {
    if (!input.has_data()) {
      input.mutable_data()->resize(ZerosFor(input));
    }
  }
  return {};
}

}  // namespace tensorlease::daemon
