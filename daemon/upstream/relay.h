// What travels with a request that came in Triton's own API, besides what the broker sees of it.
#pragma once

#include <optional>

#include "inference/inference.pb.h"
#include "upstream/grpc_client.h"

namespace tensorlease::daemon {

struct Relay {
  // The request as it came, less its raw contents and the parameters that name regions and
  // sequences. Its tensors are in the same order as the broker's.
  inference::ModelInferRequest request;
  Headers headers;
  // The size of the request as it came.
  size_t bytes = 0;
  // Nothing is left in the two above that the broker's request does not say, so any route will do.
  bool is_plain = false;
  // Runs as the request is sent to a decoupled model. It must not call the broker.
  Task on_stream;

  // The latest message from Triton, less its raw contents. Unset if it came over HTTP.
  std::optional<inference::ModelStreamInferResponse> reply;
  // Triton's gRPC code for the latest error; 0 if it gave none.
  int code = 0;
  // The request's error has already gone to its caller, as one response of a stream.
  bool error_was_passed_on = false;
};

}  // namespace tensorlease::daemon
