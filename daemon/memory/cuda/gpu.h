// One GPU, as the daemon uses it.
//
// A context costs hundreds of MiB of the GPU's memory, so it is made by the first allocation, and
// then kept until the process exits. Each operation borrows it for the calling thread, and returns
// only when the device has finished, because other processes cannot wait on our streams.
//
// Some errors are sticky: they break the context until the process exits. Rather than keep a list
// of them, we ask the context again after any failure. If that fails too, the GPU is lost.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "broker/memory.h"
#include "memory/cuda/driver.h"

namespace tensorlease::daemon {

// Safe on any thread. Only Allocate and Open block.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  Gpu(const CudaDriver& driver, CUdevice device, std::string uuid);

  const std::string& Uuid() const { return uuid_; }

  // Why there can be no new leases here; empty if there can.
  std::string Problem() const;

  // Returns zeroed memory, and completes the address with its handle. Fails with OUT_OF_MEMORY or
  // MEMORY_UNAVAILABLE.
  Result<std::unique_ptr<Backing>> Allocate(RegionAddress address);

  // Opens another process's memory, as a client does. Fails with MEMORY_UNAVAILABLE.
  Result<std::unique_ptr<Backing>> Open(const v1::LeaseInfo& lease);

 private:
  class Region;

  // Fails with LEASE_LOST once a sticky error has been seen.
  Result<> Verify() const;
  CUresult Run(absl::FunctionRef<CUresult()> operation);
  CUresult RetainContext(CUcontext& context);
  Failure CannotAllocate(uint64_t byte_size, CUresult status);
  Failure CannotExport(CUresult status);
  void SetProblem(std::string problem, bool lost);

  const CudaDriver driver_;
  const CUdevice device_;
  const std::string uuid_;

  // Held while the context is made, which can take seconds.
  std::mutex context_mutex_;
  CUcontext context_ = nullptr;

  // The loop takes this one, so it is never held across a CUDA call.
  mutable std::mutex health_mutex_;
  std::string problem_;
  bool lost_ = false;
};

}  // namespace tensorlease::daemon
