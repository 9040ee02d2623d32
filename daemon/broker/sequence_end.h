// The request that ends a sequence for a client that did not. The upstream has no call for that,
// and refuses an end without inputs, so it is the last step again, with zeros.
#pragma once

#include "broker/model.h"

namespace tensorlease::daemon {

// What has to be kept of a step: its shapes, and the values of its shape tensors.
v1::InferRequest OutlineOf(const v1::InferRequest& step, const Model& model);

// Fails if the zeros would be too many to send inline.
Result<> FillWithZeros(v1::InferRequest& outline);

}  // namespace tensorlease::daemon
