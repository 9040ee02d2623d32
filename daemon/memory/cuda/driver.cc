#include "memory/cuda/driver.h"

#include <dlfcn.h>

namespace tensorlease::daemon {

Result<CudaDriver> CudaDriver::Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const char* why = dlerror();
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "no CUDA driver: {}. Install NVIDIA's driver, or give the daemon's container a "
                "GPU, and restart the daemon.",
                why);
  }

  const char* missing = nullptr;
  const auto load = [&]<typename Pointer>(Pointer& function, const char* symbol) {
    function = reinterpret_cast<Pointer>(dlsym(library, symbol));
    if (function == nullptr) {
      missing = symbol;
    }
  };
  CudaDriver driver;
  load(driver.init, "cuInit");
  load(driver.get_error_name, "cuGetErrorName");
  load(driver.get_error_string, "cuGetErrorString");
  load(driver.device_get_count, "cuDeviceGetCount");
  load(driver.device_get, "cuDeviceGet");
  load(driver.device_get_uuid, "cuDeviceGetUuid_v2");
  load(driver.primary_ctx_retain, "cuDevicePrimaryCtxRetain");
  load(driver.ctx_push_current, "cuCtxPushCurrent_v2");
  load(driver.ctx_pop_current, "cuCtxPopCurrent_v2");
  load(driver.ctx_synchronize, "cuCtxSynchronize");
  load(driver.mem_get_info, "cuMemGetInfo_v2");
  load(driver.mem_alloc, "cuMemAlloc_v2");
  load(driver.mem_free, "cuMemFree_v2");
  load(driver.memset_d8, "cuMemsetD8_v2");
  load(driver.memcpy_to_device, "cuMemcpyHtoD_v2");
  load(driver.memcpy_to_host, "cuMemcpyDtoH_v2");
  load(driver.ipc_get_mem_handle, "cuIpcGetMemHandle");
  load(driver.ipc_open_mem_handle, "cuIpcOpenMemHandle_v2");
  load(driver.ipc_close_mem_handle, "cuIpcCloseMemHandle");
  if (missing != nullptr) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "the CUDA driver is too old: libcuda.so.1 has no {}. Install one for CUDA 11.4 or "
                "newer, and restart the daemon.",
                missing);
  }
  return driver;
}

std::string CudaDriver::Describe(CUresult status) const {
  const char* name = nullptr;
  const char* text = nullptr;
  if (get_error_name(status, &name) != CUDA_SUCCESS ||
      get_error_string(status, &text) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(status));
  }
  return fmt::format("{} ({})", name, text);
}

}  // namespace tensorlease::daemon
