#pragma once

#include <functional>
#include <string>

#include "api/triton/errors.h"
#include "broker/broker.h"
#include "inference/inference.pb.h"

namespace tensorlease::daemon {

// One type serves all six calls, because it holds the response's fields as unknown fields.
using RegionAnswer = std::function<void(InTritonsTerms<inference::Empty>)>;

// Serves Triton's six calls about shared memory, from the session's own names. Returns false if the
// method is none of them.
bool ServeRegionCall(Broker& broker, const Session& session, const std::string& method,
                     const Caller& caller, const std::string& request, const RegionAnswer& answer);

}  // namespace tensorlease::daemon
