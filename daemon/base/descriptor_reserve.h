// Reserves the last file descriptors for essential work. As descriptors run out, the daemon first
// refuses leases, then sessions, then new connections to Triton's HTTP port. The rest are for gRPC
// connections to Triton, the daemon's own files, and health and status calls.
//
// The kernel gives out the lowest free number, so a high one means that all below it are taken.
#pragma once

#include <cstdint>

#include "base/fd.h"

namespace tensorlease::daemon {

enum class DescriptorUse : uint8_t { kLease, kSession, kHttpToTriton };

// The number of descriptors that leases may not use.
int ReservedDescriptors();

bool IsInReserve(int descriptor, DescriptorUse use);

// Returns the descriptor, unless this use may not have it. Then it closes it, and sets errno to
// EMFILE.
Fd UnlessInReserve(Fd descriptor, DescriptorUse use);

}  // namespace tensorlease::daemon
