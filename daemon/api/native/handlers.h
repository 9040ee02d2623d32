// The methods of tensorlease.v1.
#pragma once

#include "api/context.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

// Those about sessions and leases, which call the broker.
void AddLeaseMethods(Router& router);
// Those about models, which call Triton.
void AddModelMethods(Router& router);
// Infer and InferStream.
void AddInferenceMethods(Router& router);

}  // namespace tensorlease::daemon
