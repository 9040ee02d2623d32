#pragma once

#include <vector>

#include "broker/region.h"

namespace tensorlease::daemon {

// Pins a slice of one of the session's leases.
Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access);

// Pins every slice of a request, or none.
Result<std::vector<Pin>> PinSlices(const Session& session, const v1::InferRequest& request);

}  // namespace tensorlease::daemon
