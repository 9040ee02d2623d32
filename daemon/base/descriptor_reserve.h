// The last descriptors are kept for what must never fail. As they run out, the daemon first refuses
// leases, then sessions, then further connections to Triton's HTTP port. The rest serve gRPC's
// connections to Triton, the daemon's own files, and callers who only ask how it is.
//
// The kernel gives out the lowest free number, so a high one means that all below it are taken.
#pragma once

#include <cstdint>

#include "base/fd.h"

namespace tensorlease::daemon {

enum class DescriptorUse : uint8_t { kLease, kSession, kHttpToTriton };

// How many are kept from leases.
int ReservedDescriptors();

bool IsInReserve(int descriptor, DescriptorUse use);

// Passes a descriptor on, unless it is kept from this use: then it is closed, and errno is EMFILE.
Fd UnlessInReserve(Fd descriptor, DescriptorUse use);

}  // namespace tensorlease::daemon
