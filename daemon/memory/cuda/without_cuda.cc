#include "memory/cuda/cuda_memory.h"

namespace tensorlease::daemon {
namespace {

class AbsentMemory final : public Memory {
 public:
  Result<Pool> Locate(const std::string& /*device*/) override { return Refusal(); }
  Result<std::unique_ptr<Backing>> Allocate(const Allocation& /*allocation*/) override {
    return Refusal();
  }
  std::string Problem() const override {
    return "this daemon was built without CUDA. Build it with the CUDA Toolkit installed, or with "
           "-DTENSORLEASE_CUDA_INCLUDE_DIR set to the folder of cuda.h.";
  }

 private:
  Failure Refusal() const { return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", Problem()); }
};

}  // namespace

std::unique_ptr<Memory> MakeCudaMemory(const CudaConfig& /*config*/) {
  return std::make_unique<AbsentMemory>();
}

Result<std::unique_ptr<Backing>> OpenCudaLease(const v1::LeaseInfo& /*lease*/) {
  return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this program was built without CUDA");
}

}  // namespace tensorlease::daemon
