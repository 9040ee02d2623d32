// The CUDA driver, loaded at run time so that one binary serves hosts with and without a GPU.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <string>

#include "base/result.h"

namespace tensorlease::daemon {

class CudaDriver {
  // Converts to the type of the function that it initialises.
  struct Symbol {
    template <typename Signature>
    operator Signature*() const {
      return reinterpret_cast<Signature*>(address);
    }
    void* address;
  };

  Symbol Find(const char* name) {
    void* address = library_ != nullptr ? dlsym(library_, name) : nullptr;
    if (library_ != nullptr && address == nullptr) {
      loaded = Fail(v1::REASON_MEMORY_UNAVAILABLE,
                    "the CUDA driver is too old: libcuda.so.1 has no {}. Install one for CUDA 11.4 "
                    "or newer, and restart the daemon.",
                    name);
    }
    return {address};
  }

  static Failure NoDriver(const char* why) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "no CUDA driver: {}. Install NVIDIA's driver, or give the daemon's container a "
                "GPU, and restart the daemon.",
                why);
  }

  // It is never unloaded.
  void* library_ = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

 public:
  // If this is an error, no function may be called.
  Result<> loaded = library_ != nullptr ? Result<>() : NoDriver(dlerror());

  // Each function has the type of the exact symbol that it is loaded from. The unsuffixed twins of
  // the "_v2" ones resolve too, but to old ABIs: cuMemAlloc takes a 32-bit size.
  decltype(&cuInit) init = Find("cuInit");
  decltype(&cuGetErrorName) get_error_name = Find("cuGetErrorName");
  decltype(&cuGetErrorString) get_error_string = Find("cuGetErrorString");
  decltype(&cuDeviceGetCount) device_get_count = Find("cuDeviceGetCount");
  decltype(&cuDeviceGet) device_get = Find("cuDeviceGet");
  decltype(&cuDeviceGetUuid_v2) device_get_uuid = Find("cuDeviceGetUuid_v2");
  decltype(&cuDevicePrimaryCtxRetain) primary_ctx_retain = Find("cuDevicePrimaryCtxRetain");
  decltype(&cuCtxPushCurrent_v2) ctx_push_current = Find("cuCtxPushCurrent_v2");
  decltype(&cuCtxPopCurrent_v2) ctx_pop_current = Find("cuCtxPopCurrent_v2");
  decltype(&cuCtxSynchronize) ctx_synchronize = Find("cuCtxSynchronize");
  decltype(&cuMemGetInfo_v2) mem_get_info = Find("cuMemGetInfo_v2");
  decltype(&cuMemAlloc_v2) mem_alloc = Find("cuMemAlloc_v2");
  decltype(&cuMemFree_v2) mem_free = Find("cuMemFree_v2");
  decltype(&cuMemsetD8_v2) memset_d8 = Find("cuMemsetD8_v2");
  decltype(&cuMemcpyHtoD_v2) memcpy_to_device = Find("cuMemcpyHtoD_v2");
  decltype(&cuMemcpyDtoH_v2) memcpy_to_host = Find("cuMemcpyDtoH_v2");
  decltype(&cuIpcGetMemHandle) ipc_get_mem_handle = Find("cuIpcGetMemHandle");
  decltype(&cuIpcOpenMemHandle_v2) ipc_open_mem_handle = Find("cuIpcOpenMemHandle_v2");
  decltype(&cuIpcCloseMemHandle) ipc_close_mem_handle = Find("cuIpcCloseMemHandle");

  // "CUDA_ERROR_NO_DEVICE (no CUDA-capable device is detected)".
  std::string Describe(CUresult status) const {
    const char* name = nullptr;
    const char* text = nullptr;
    if (get_error_name(status, &name) != CUDA_SUCCESS ||
        get_error_string(status, &text) != CUDA_SUCCESS) {
      return fmt::format("CUDA error {}", static_cast<int>(status));
    }
    return fmt::format("{} ({})", name, text);
  }
};

// Loads the driver when it is first needed. That makes no CUDA call.
inline const CudaDriver& Cuda() {
  static const CudaDriver driver;
  return driver;
}

}  // namespace tensorlease::daemon
