// Builds the request that ends an abandoned sequence. Triton has no call for that, and refuses an
// end without inputs, so we repeat the last step with zeros. If that would exceed 64 MiB,
// dimensions of open size become 1.
#pragma once

#include "broker/api_limits.h"
#include "broker/model.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

// What has to be kept of a step: its shapes, and the values of its shape tensors.
inline v1::InferRequest OutlineOf(const v1::InferRequest& step, const Model& model) {
  // The last step's shapes are the safest, but shrink huge ones, which would produce a huge reply.
  const bool shrinks = BytesOfZeros(step.inputs()) > kMaxRequestBytes;
  v1::InferRequest outline;
  outline.set_sequence_end(true);
  for (const v1::Tensor& input : step.inputs()) {
    // A relayed step may name inputs that the model does not have.
    const v1::TensorSpec* spec = model.FindInput(input.name()).value_or(nullptr);
    if (spec == nullptr) {
      continue;
    }
    v1::Tensor& kept = *outline.add_inputs();
    kept.set_name(input.name());
    kept.set_datatype(input.datatype());
    for (int axis = 0; axis < input.shape_size(); ++axis) {
      const bool is_open = axis < spec->shape_size() && spec->shape(axis) < 0;
      kept.add_shape(shrinks && is_open && !spec->is_shape_tensor() ? 1 : input.shape(axis));
    }
    if (spec->is_shape_tensor() && input.has_data()) {
      kept.set_data(input.data());
    }
  }
  return outline;
}

}  // namespace tensorlease::daemon
