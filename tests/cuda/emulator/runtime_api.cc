// Preloaded into the real Triton, this replaces the few functions of the CUDA runtime that it
// needs to serve CUDA shared memory to models on the CPU. The errors have the driver's numbers,
// which are the runtime's too.
#include <cuda.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <string_view>

#include "machine.h"

namespace {

thread_local int current_ordinal = 0;
// By ordinal; null until the device is first used.
std::array<std::atomic<CUcontext>, cuda_emulator::kDeviceCount> contexts;

template <typename Operation>
CUresult OnDevice(int ordinal, Operation operation) {
  CUdevice device = 0;
  CUresult status = cuInit(0);
  if (status == CUDA_SUCCESS) {
    status = cuDeviceGet(&device, ordinal);
  }
  if (status != CUDA_SUCCESS) {
    return status;
  }
  CUcontext context = contexts.at(ordinal);
  if (context == nullptr) {
    cuDevicePrimaryCtxRetain(&context, device);
    contexts.at(ordinal) = context;
  }
  cuCtxPushCurrent(context);
  status = operation();
  cuCtxPopCurrent(nullptr);
  return status;
}

CUdeviceptr Address(const void* pointer) {
  return std::bit_cast<CUdeviceptr>(pointer);
}

// The runtime finds a pointer's device by itself. Gives kNoDevice for host memory.
int OrdinalOf(const void* pointer) {
  int ordinal = cuda_emulator::kNoDevice;
  if (cuInit(0) == CUDA_SUCCESS) {
    cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Address(pointer));
  }
  return ordinal;
}

}  // namespace

extern "C" {

CUresult cudaSetDevice(int ordinal) {
  return OnDevice(ordinal, [&] {
    current_ordinal = ordinal;
    return CUDA_SUCCESS;
  });
}

CUresult cudaIpcOpenMemHandle(void** pointer, CUipcMemHandle handle, unsigned flags) {
  CUdeviceptr base = 0;
  const CUresult status =
      OnDevice(current_ordinal, [&] { return cuIpcOpenMemHandle(&base, handle, flags); });
  *pointer = std::bit_cast<void*>(base);
  return status;
}

CUresult cudaIpcCloseMemHandle(void* pointer) {
  return OnDevice(OrdinalOf(pointer), [&] { return cuIpcCloseMemHandle(Address(pointer)); });
}

CUresult cudaGetDriverEntryPoint(const char* symbol, void** function, uint64_t /*flags*/,
                                 int* not_found) {
  *function = nullptr;
  if (std::string_view(symbol) == "cuMemGetAddressRange") {
    *function = reinterpret_cast<void*>(&cuMemGetAddressRange);
  } else if (std::string_view(symbol) == "cuGetErrorString") {
    *function = reinterpret_cast<void*>(&cuGetErrorString);
  }
  if (not_found != nullptr) {
    *not_found = *function == nullptr ? 1 : 0;
  }
  return CUDA_SUCCESS;
}

// Without a GPU of its own, Triton uses only the default stream.
CUresult cudaStreamSynchronize(CUstream /*stream*/) {
  CUresult status = CUDA_SUCCESS;
  for (int ordinal = 0; ordinal < cuda_emulator::kDeviceCount; ++ordinal) {
    if (contexts.at(ordinal) != nullptr && status == CUDA_SUCCESS) {
      status = OnDevice(ordinal, [] { return cuStreamSynchronize(nullptr); });
    }
  }
  return status;
}

CUresult cudaMemcpyAsync(void* into, const void* from, size_t size, int /*kind*/,
                         CUstream /*stream*/) {
  const int target = OrdinalOf(into);
  const int source = OrdinalOf(from);
  if (target == cuda_emulator::kNoDevice && source == cuda_emulator::kNoDevice) {
    std::memmove(into, from, size);
    return CUDA_SUCCESS;
  }
  if (target == cuda_emulator::kNoDevice) {
    return OnDevice(source, [&] { return cuMemcpyDtoH(into, Address(from), size); });
  }
  if (source == cuda_emulator::kNoDevice) {
    return OnDevice(target, [&] { return cuMemcpyHtoD(Address(into), from, size); });
  }
  return OnDevice(target, [&] { return cuMemcpyDtoD(Address(into), Address(from), size); });
}

CUresult cudaMemcpy(void* into, const void* from, size_t size, int kind) {
  const CUresult status = cudaMemcpyAsync(into, from, size, kind, nullptr);
  return status == CUDA_SUCCESS ? cudaStreamSynchronize(nullptr) : status;
}

}  // extern "C"
