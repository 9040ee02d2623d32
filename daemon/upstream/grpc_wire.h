// Inference in the form of Triton's gRPC API.
#pragma once

#include "broker/upstream.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

inference::ModelInferRequest EncodeForGrpc(const Submission& submission);

// Takes the raw contents out of the reply, and leaves the rest.
v1::InferResponse DecodeFromGrpc(inference::ModelInferResponse& reply);

// The reverse: all but the raw contents.
inference::ModelInferResponse OutlineForGrpc(const v1::InferResponse& response);

}  // namespace tensorlease::daemon
