// The request that ends a sequence for a client that did not. The upstream has no call for that,
// and refuses an end without inputs, so it is the last step again, with zeros.
#pragma once

#include "broker/model.h"

namespace tensorlease::daemon {

// What has to be kept of a step: its shapes, and the values of its shape tensors.
v1::InferRequest OutlineOf(const v1::InferRequest& step, const Model& model);

// The size of a tensor of zeros, or of empty strings.
uint64_t BytesOfZeros(const v1::Tensor& tensor);
uint64_t BytesOfZeros(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors);

}  // namespace tensorlease::daemon
