// Requests in the form of Triton's HTTP API: JSON, followed by the inline tensors' bytes.
#pragma once

#include <string>

#include "upstream/http/client.h"
#include "upstream/submission.h"

namespace tensorlease::daemon {

// Whether HTTP is both right and faster for this request.
bool SuitsHttp(const Submission& submission);

// The whole request, head and body.
std::string EncodeForHttp(const Submission& submission);

std::string EncodeRegistration(const std::string& name, const RegionAddress& address);

Result<v1::InferResponse> DecodeFromHttp(HttpReply reply, const v1::InferRequest& request);

}  // namespace tensorlease::daemon
