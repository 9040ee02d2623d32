// Builds the request that ends an abandoned sequence. Triton has no call for that, and refuses an
// end without inputs, so we repeat the last step with zeros. If that would exceed 64 MiB,
// dimensions of open size become 1.
#pragma once

#include "broker/model.h"

namespace tensorlease::daemon {

// What has to be kept of a step: its shapes, and the values of its shape tensors.
v1::InferRequest OutlineOf(const v1::InferRequest& step, const Model& model);

// The size of a tensor of zeros, or of empty strings.
uint64_t BytesOfZeros(const v1::Tensor& tensor);
uint64_t BytesOfZeros(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);

}  // namespace tensorlease::daemon
