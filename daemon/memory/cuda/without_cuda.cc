#include "memory/cuda/absent_memory.h"
#include "memory/cuda/cuda_memory.h"

namespace tensorlease::daemon {

std::unique_ptr<Memory> MakeCudaMemory(const CudaConfig& /*config*/) {
  return std::make_unique<AbsentMemory>(
      "this daemon was built without CUDA. Build it with the CUDA Toolkit installed, or with "
      "-DTENSORLEASE_CUDA_INCLUDE_DIR set to the folder of cuda.h.");
}

Result<std::unique_ptr<Backing>> OpenCudaLease(const v1::LeaseInfo& /*lease*/) {
  return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this program was built without CUDA");
}

}  // namespace tensorlease::daemon
