#include "upstream/sequence_end.h"

#include <algorithm>

#include "broker/api_limits.h"
#include "broker/arithmetic.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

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
  outline.set_sequence_end(true);
  for (const v1::Tensor& input : step.inputs()) {
    // A relayed step may name inputs that the model does not have.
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
  // The last step's shapes are the safest, but shrink huge ones, which would produce a huge reply.
  if (BytesOfZeros(outline.inputs()) > kMaxRequestBytes) {
    ShrinkOpenDimensions(outline, model);
  }
  return outline;
}

uint64_t BytesOfZeros(const v1::Tensor& tensor) {
  const uint64_t empty_strings = Multiply(ElementCount(ShapeOf(tensor)), sizeof(uint32_t));
  return FixedByteSize(tensor.datatype(), ShapeOf(tensor)).value_or(empty_strings);
}

uint64_t BytesOfZeros(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) {
  uint64_t total = 0;
  for (const v1::Tensor& tensor : tensors) {
    total = Add(total, BytesOfZeros(tensor));
  }
  return total;
}

}  // namespace tensorlease::daemon
