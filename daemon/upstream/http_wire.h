// Inference in the form of Triton's HTTP API: JSON, followed by the inline tensors' bytes.
#pragma once

#include <string>

#include "broker/upstream.h"
#include "upstream/http_client.h"

namespace tensorlease::daemon {

// Whether HTTP is both right and faster for this request.
bool SuitsHttp(const Submission& submission);

// The whole request, head and body.
std::string EncodeForHttp(const Submission& submission);

Result<v1::InferResponse> DecodeFromHttp(const HttpReply& reply);

}  // namespace tensorlease::daemon
