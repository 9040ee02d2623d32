// The CUDA driver, loaded at run time so that one binary serves hosts with and without a GPU.
#pragma once

#include <cuda.h>

#include <string>

#include "base/result.h"

namespace tensorlease::daemon {

// Each function has the type of the exact symbol that it is loaded from. The unsuffixed twins of
// the "_v2" ones resolve too, but to old ABIs: cuMemAlloc takes a 32-bit size.
struct CudaDriver {
  // Fails with MEMORY_UNAVAILABLE. Makes no CUDA call. The library is never unloaded.
  static Result<CudaDriver> Load();

  // "CUDA_ERROR_NO_DEVICE (no CUDA-capable device is detected)".
  std::string Describe(CUresult status) const;

  decltype(&cuInit) init = nullptr;
  decltype(&cuGetErrorName) get_error_name = nullptr;
  decltype(&cuGetErrorString) get_error_string = nullptr;
  decltype(&cuDeviceGetCount) device_get_count = nullptr;
  decltype(&cuDeviceGet) device_get = nullptr;
  decltype(&cuDeviceGetUuid_v2) device_get_uuid = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) primary_ctx_retain = nullptr;
  decltype(&cuCtxPushCurrent_v2) ctx_push_current = nullptr;
  decltype(&cuCtxPopCurrent_v2) ctx_pop_current = nullptr;
  decltype(&cuCtxSynchronize) ctx_synchronize = nullptr;
  decltype(&cuMemGetInfo_v2) mem_get_info = nullptr;
  decltype(&cuMemAlloc_v2) mem_alloc = nullptr;
  decltype(&cuMemFree_v2) mem_free = nullptr;
  decltype(&cuMemsetD8_v2) memset_d8 = nullptr;
  decltype(&cuMemcpyHtoD_v2) memcpy_to_device = nullptr;
  decltype(&cuMemcpyDtoH_v2) memcpy_to_host = nullptr;
  decltype(&cuIpcGetMemHandle) ipc_get_mem_handle = nullptr;
  decltype(&cuIpcOpenMemHandle_v2) ipc_open_mem_handle = nullptr;
  decltype(&cuIpcCloseMemHandle) ipc_close_mem_handle = nullptr;
};

}  // namespace tensorlease::daemon
