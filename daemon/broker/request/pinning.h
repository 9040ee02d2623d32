#pragma once

#include <vector>

#include "broker/request/job.h"

namespace tensorlease::daemon {

// Pins a slice of one of the session's leases.
Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access);

// Returns a pin in the same lease as the slice. There must be one.
const Pin& PinOf(const std::vector<Pin>& pins, const v1::Slice& slice);

// Pins every slice of a request, or none.
Result<std::vector<Pin>> PinSlices(const Session& session, const std::vector<Job::Slice>& slices);

}  // namespace tensorlease::daemon
