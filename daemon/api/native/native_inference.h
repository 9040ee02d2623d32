#pragma once

#include "api/inference.h"
#include "api/native/placing.h"

namespace tensorlease::daemon {

// Checks a request of tensorlease.v1, hands it to the broker, and ends the call with its answer.
// `as_stream` says that the call is InferStream.
void SubmitNative(InferenceContext& context, Declarations& declarations, const CallPtr& call,
                  v1::InferRequest&& request, bool as_stream);

}  // namespace tensorlease::daemon
