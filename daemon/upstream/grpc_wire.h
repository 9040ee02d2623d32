// Inference in the form of Triton's gRPC API.
#pragma once

#include "broker/upstream.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

inference::ModelInferRequest EncodeForGrpc(const Submission& submission);

v1::InferResponse DecodeFromGrpc(inference::ModelInferResponse reply);

}  // namespace tensorlease::daemon
