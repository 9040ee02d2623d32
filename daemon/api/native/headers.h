// The headers that a request brings for Triton.
#pragma once

#include "config/config.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// None may replace one that the daemon sends, or break out of its line.
Result<> CheckHeaders(const v1::InferRequest& request, const UpstreamConfig& upstream);

// Those of `headers`, sorted, with names in lower case.
Headers CallersHeaders(const v1::InferRequest& request);
// With the trace context.
Headers AllHeaders(const v1::InferRequest& request);

}  // namespace tensorlease::daemon
