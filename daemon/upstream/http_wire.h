// Requests in the form of Triton's HTTP API: JSON, followed by the inline tensors' bytes.
#pragma once

#include <string>
#include <unordered_map>

#include "broker/upstream.h"
#include "upstream/http_client.h"

namespace tensorlease::daemon {

// Whether HTTP is both right and faster for this request.
bool SuitsHttp(const Submission& submission);

// The whole request, head and body.
std::string EncodeForHttp(const Submission& submission);

std::string EncodeRegistration(const std::string& name, const RegionAddress& address);

Result<v1::InferResponse> DecodeFromHttp(HttpReply reply, const v1::InferRequest& request);

// A reply whose outputs are all in regions says only their shapes, so a loop gets the same few
// again and again. This parses each of them once.
class RememberingDecoder {
 public:
  Result<v1::InferResponse> Decode(HttpReply reply, const v1::InferRequest& request);

 private:
  std::unordered_map<std::string, v1::InferResponse> by_body_;
};

}  // namespace tensorlease::daemon
