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

#include <mutex>
#include <string>

#include "base/log.h"
#include "config/config.h"
#include "memory/cuda/driver.h"

namespace tensorlease::daemon {

// Safe on any thread. Only RetainContext and Run block.
class Gpu {
 public:
  CUresult RetainContext() {
    const std::scoped_lock lock(context_mutex_);
    if (context_ != nullptr) {
      return CUDA_SUCCESS;
    }
    CUcontext context = nullptr;
    const CUresult status = Cuda().primary_ctx_retain(&context, device);
    context_ = status == CUDA_SUCCESS ? context : nullptr;
    return status;
  }

  // Runs an operation in the context.
  CUresult Run(absl::FunctionRef<CUresult()> operation) {
    if (const CUresult retained = RetainContext(); retained != CUDA_SUCCESS) {
      return retained;
    }
    CUcontext context = context_;
    CUresult status = Cuda().ctx_push_current(context);
    CUresult health = status;
    if (status == CUDA_SUCCESS) {
      status = operation();
      health = status == CUDA_SUCCESS ? status : Cuda().ctx_synchronize();
      Cuda().ctx_pop_current(&context);
    }
    if (health != CUDA_SUCCESS) {
      SetProblem(
          fmt::format("{} failed with {}, and its leases are lost. Restart the daemon to use "
                      "it again; host leases are not affected.",
                      uuid, Cuda().Describe(health)),
          /*lost=*/true);
    }
    return status;
  }

  // Fails with LEASE_LOST once a sticky error has been seen.
  Result<> Verify() const {
    const std::scoped_lock lock(health_mutex_);
    return lost_ ? Fail(v1::REASON_LEASE_LOST, "{}", problem_) : Result<>();
  }

  // Why there can be no new leases here; empty if there can.
  std::string Problem() const {
    const std::scoped_lock lock(health_mutex_);
    return problem_;
  }

  void SetProblem(std::string problem, bool lost) {
    const std::scoped_lock lock(health_mutex_);
    if (lost_) {
      return;  // The first sticky error is the cause of the rest.
    }
    Log(Severity::kError, "{}", problem);
    problem_ = std::move(problem);
    lost_ = lost;
  }

  // These are set when the GPU is listed, and never change.
  int ordinal = 0;
  CUdevice device = 0;
  std::string uuid;
  CudaDeviceConfig settings;

 private:
  // Held while the context is made, which can take seconds.
  std::mutex context_mutex_;
  CUcontext context_ = nullptr;

  // The loop takes this one, so it is never held across a CUDA call.
  mutable std::mutex health_mutex_;
  std::string problem_;
  bool lost_ = false;
};

}  // namespace tensorlease::daemon
