#pragma once

#include <memory>

#include "broker/memory.h"
#include "config/config.h"

namespace tensorlease::daemon {

// GPU memory, shared by CUDA IPC. It never fails and makes no CUDA call: on a host without a
// driver, the result refuses every lease and its Problem() says why.
std::unique_ptr<Memory> MakeCudaMemory(const CudaConfig& config);

// Opens a lease in this process, which is not the daemon. Fails with MEMORY_UNAVAILABLE. Blocks.
Result<std::unique_ptr<Backing>> OpenCudaLease(const v1::LeaseInfo& lease);

}  // namespace tensorlease::daemon
