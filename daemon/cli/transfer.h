// Large tensors travel in leases. They are filled and emptied with Write and Read, not mapped, so
// the command needs only the daemon's socket, and not its /dev/shm.
#pragma once

#include <string>

#include "base/result.h"
#include "cli/connection.h"

namespace tensorlease::daemon {

// Moves inputs into leases until the rest fit inline. The leases end with the request's session.
Result<> LeaseLargeInputs(Connection& connection, v1::InferRequest& request);

// Brings an output inline if it came in a slice.
Result<> FetchOutput(Connection& connection, const std::string& session, v1::Tensor& output);

}  // namespace tensorlease::daemon
