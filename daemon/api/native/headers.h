// The headers that a request brings for Triton.
#pragma once

#include "config/config.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// Refuses a header that would replace one of the daemon's, or inject another line.
Result<> CheckHeaders(const v1::InferRequest& request, const UpstreamConfig& upstream);

// Returns the request's `headers`, sorted, with names in lower case.
Headers CallersHeaders(const v1::InferRequest& request);
// Returns CallersHeaders and the trace context.
Headers AllHeaders(const v1::InferRequest& request);

}  // namespace tensorlease::daemon
