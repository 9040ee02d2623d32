// The functions of libcuda.so.1, as cuda.h declares them. Its macros give each its versioned name,
// so a caller that looks up an old, unsuffixed symbol finds none.
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>
#include <utility>

#include "process.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

namespace {

using cuda_emulator::AllocationId;
using cuda_emulator::Context;
using cuda_emulator::Mapping;
using cuda_emulator::Process;
using cuda_emulator::Refusal;

struct ErrorText {
  CUresult status;
  const char* name;
  const char* text;
};

constexpr auto kErrorTexts = std::to_array<ErrorText>({
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {CUDA_ERROR_NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {CUDA_ERROR_DEVICE_UNAVAILABLE, "CUDA_ERROR_DEVICE_UNAVAILABLE", "the device is busy"},
    {CUDA_ERROR_NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {CUDA_ERROR_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {CUDA_ERROR_ECC_UNCORRECTABLE, "CUDA_ERROR_ECC_UNCORRECTABLE", "uncorrectable ECC error"},
    {CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", "no peer access"},
    {CUDA_ERROR_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {CUDA_ERROR_NOT_FOUND, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {CUDA_ERROR_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access"},
    {CUDA_ERROR_NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "capturing"},
    {CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", "invalidated"},
    {CUDA_ERROR_UNKNOWN, "CUDA_ERROR_UNKNOWN", "unknown error"},
});

CUresult LookUp(CUresult status, const char* ErrorText::* field, const char** answer) {
  const auto* found = std::ranges::find(kErrorTexts, status, &ErrorText::status);
  *answer = found == kErrorTexts.end() ? nullptr : found->*field;
  return *answer == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Device memory that a copy names.
struct Range {
  Range(Process& process, CUdeviceptr address, size_t size)
      : mapping(process.Holding(address, size)),
        bytes(mapping.bytes.subspan(address - mapping.base, size)) {}

  Mapping mapping;
  std::span<char> bytes;
};

// Queues work on one range, which must be on the stream's device.
void Queue(Process& process, CUstream handle, const Range& range, std::function<void()> run) {
  const auto [context, stream] = process.Resolve(handle);
  CheckDevice(*context, range.mapping);
  context->work.Add(
      {.stream = stream, .allocations = {range.mapping.id.number}, .run = std::move(run)});
}

void Finish(Process& process, CUstream handle) {
  process.CheckNoCapture();
  const auto [context, stream] = process.Resolve(handle);
  context->work.Finish(stream);
}

// Like the copies below, it serves a function and its Async twin. Only a copy to the host waits.
CUresult Fill(const char* function, CUdeviceptr into, int value, size_t size, CUstream stream) {
  return Process::Call(function, [&](Process& process) {
    const Range range(process, into, size);
    Queue(process, stream, range, [=] { std::memset(range.bytes.data(), value, size); });
  });
}

CUresult CopyToDevice(const char* function, CUdeviceptr into, const void* from, size_t size,
                      CUstream stream) {
  return Process::Call(function, [&](Process& process) {
    const Range range(process, into, size);
    Queue(process, stream, range,
          [range, staged = std::string(static_cast<const char*>(from), size)] {
            std::ranges::copy(staged, range.bytes.begin());
          });
  });
}

CUresult CopyToHost(const char* function, void* into, CUdeviceptr from, size_t size,
                    CUstream stream) {
  return Process::Call(function, [&](Process& process) {
    const Range range(process, from, size);
    Queue(process, stream, range, [=] { std::memcpy(into, range.bytes.data(), size); });
    Finish(process, stream);
  });
}

CUresult CopyOnDevice(const char* function, CUdeviceptr into, CUdeviceptr from, size_t size,
                      CUstream handle) {
  return Process::Call(function, [&](Process& process) {
    const Range target(process, into, size);
    const Range source(process, from, size);
    const auto [context, stream] = process.Resolve(handle);
    if (context != source.mapping.context) {
      CheckDevice(*context, target.mapping);
    }
    context->work.Add(
        {.stream = stream,
         .allocations = {target.mapping.id.number, source.mapping.id.number},
         .run = [=] { std::memmove(target.bytes.data(), source.bytes.data(), size); }});
  });
}

CUcontext HandleOf(Context* context) {
  return reinterpret_cast<CUcontext>(context);
}

}  // namespace

CUresult cuGetErrorName(CUresult status, const char** name) {
  return LookUp(status, &ErrorText::name, name);
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return LookUp(status, &ErrorText::text, text);
}

// Devices

CUresult cuInit(unsigned /*flags*/) {
  return Process::Call(__func__, [](Process& process) { process.Initialize(); });
}

CUresult cuDeviceGetCount(int* count) {
  return Process::Call(__func__, [&](Process& process) { *count = process.DeviceCount(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Process::Call(__func__,
                       [&](Process& process) { *device = process.ContextOf(ordinal).ordinal; });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return Process::Call(__func__, [&](Process& process) {
    *uuid = cuda_emulator::UuidOf(process.ContextOf(device).device);
  });
}

// Contexts

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return Process::Call(__func__, [&](Process& process) {
    Context& context = process.ContextOf(device);
    process.Retain(context);
    *handle = HandleOf(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Process::Call(__func__,
                       [&](Process& process) { process.Release(process.ContextOf(device)); });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return Process::Call(
      __func__, [&](Process& process) { Process::Stack().push_back(&process.Live(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return Process::Call(__func__, [&](Process& /*process*/) {
    if (Process::Stack().empty()) {
      throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "no context is current"};
    }
    if (handle != nullptr) {
      *handle = HandleOf(Process::Stack().back());
    }
    Process::Stack().pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return Process::Call(__func__, [&](Process& process) {
    if (!Process::Stack().empty()) {
      Process::Stack().pop_back();
    }
    if (handle != nullptr) {
      Process::Stack().push_back(&process.Live(handle));
    }
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return Process::Call(__func__, [&](Process& /*process*/) {
    *handle = Process::Stack().empty() ? nullptr : HandleOf(Process::Stack().back());
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Process::Call(__func__, [&](Process& process) {
    if (Process::Stack().empty()) {
      throw Refusal{CUDA_ERROR_INVALID_CONTEXT};  // A fair way to ask whether there is one.
    }
    *device = process.Current().ordinal;
  });
}

CUresult cuCtxSynchronize() {
  return Process::Call(__func__, [](Process& process) { process.SynchronizeContext(); });
}

// Streams

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return Process::Call(__func__, [&](Process& process) { *stream = process.CreateStream(flags); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Process::Call(__func__, [&](Process& process) { process.DestroyStream(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return Process::Call(__func__, [&](Process& process) { Finish(process, stream); });
}

// Nothing is recorded into a graph: only the rules that hold meanwhile are emulated.
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return Process::Call(__func__, [&](Process& process) {
    process.Resolve(stream).context->capture = {{.mode = mode, .thread = gettid()}};
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return Process::Call(__func__, [&](Process& process) {
    *graph = nullptr;
    const auto capture = std::exchange(process.Resolve(stream).context->capture, std::nullopt);
    if (!capture || capture->invalidated) {
      throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    }
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, Process::CaptureMode());
  return CUDA_SUCCESS;
}

// Kernels. Whatever the module, it has only the one of kernel/add_one.cu.

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return Process::Call(__func__, [&](Process& process) {
    if (access(path, R_OK) != 0) {
      throw Refusal{CUDA_ERROR_NOT_FOUND};
    }
    *module = reinterpret_cast<CUmodule>(&process.Current());
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Process::Call(__func__, [&](Process& /*process*/) {
    if (std::string_view(name) != "add_one") {
      throw Refusal{CUDA_ERROR_NOT_FOUND};
    }
    *function = reinterpret_cast<CUfunction>(module);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned /*grid_x*/, unsigned /*grid_y*/,
                        unsigned /*grid_z*/, unsigned /*block_x*/, unsigned /*block_y*/,
                        unsigned /*block_z*/, unsigned /*shared_bytes*/, CUstream handle,
                        void** arguments, void** /*extra*/) {
  return Process::Call(__func__, [&](Process& process) {
    const auto [context, stream] = process.Resolve(handle);
    if (reinterpret_cast<Context*>(function) != context) {
      throw Refusal{CUDA_ERROR_INVALID_HANDLE, "the kernel was loaded in another context"};
    }
    const uint64_t size = *static_cast<uint64_t*>(arguments[2]) * sizeof(float);
    const Range source(process, *static_cast<CUdeviceptr*>(arguments[0]), size);
    const Range target(process, *static_cast<CUdeviceptr*>(arguments[1]), size);
    CheckDevice(*context, source.mapping);
    CheckDevice(*context, target.mapping);
    const auto add_one = [=] {
      const auto* from = reinterpret_cast<const float*>(source.bytes.data());
      auto* into = reinterpret_cast<float*>(target.bytes.data());
      for (size_t index = 0; index < size / sizeof(float); ++index) {
        into[index] = from[index] + 1;
      }
    };
    context->work.Add({.stream = stream,
                       .allocations = {source.mapping.id.number, target.mapping.id.number},
                       .run = add_one});
  });
}

// Memory

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return Process::Call(__func__, [&](Process& process) {
    *free = process.FreeBytes();
    *total = cuda_emulator::kDeviceSize;
  });
}

CUresult cuMemAlloc(CUdeviceptr* base, size_t size) {
  return Process::Call(__func__, [&](Process& process) { *base = process.Allocate(size); });
}

CUresult cuMemFree(CUdeviceptr base) {
  return Process::Call(__func__, [&](Process& process) { process.Free(base); });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return Process::Call(__func__, [&](Process& process) {
    const Mapping& mapping = process.Holding(address, 1);
    if (base != nullptr) {
      *base = mapping.base;
    }
    if (size != nullptr) {
      *size = mapping.bytes.size();
    }
  });
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
  return Process::Call(__func__, [&](Process& process) {
    const Mapping* mapping = process.Find(address);
    if (mapping == nullptr) {
      throw Refusal{CUDA_ERROR_INVALID_VALUE};
    }
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(answer) = mapping->context->ordinal;
    } else if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
      *static_cast<CUcontext*>(answer) = HandleOf(mapping->context);
    } else {
      throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "this attribute is not emulated"};
    }
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr base) {
  return Process::Call(__func__, [&](Process& process) {
    const AllocationId id = process.Export(base);
    *handle = {};
    // At the end, so that a handle that was cut short, or at a NUL, does not open.
    std::memcpy(std::end(handle->reserved) - sizeof id, &id, sizeof id);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* base, CUipcMemHandle handle, unsigned flags) {
  return Process::Call(__func__, [&](Process& process) {
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) {
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the flag for lazy peer access is required"};
    }
    AllocationId id;
    std::memcpy(&id, std::end(handle.reserved) - sizeof id, sizeof id);
    *base = process.Open(id);
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  return Process::Call(__func__, [&](Process& process) { process.Close(base); });
}

// Copies

CUresult cuMemsetD8(CUdeviceptr into, unsigned char value, size_t size) {
  return Fill(__func__, into, value, size, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr into, unsigned char value, size_t size, CUstream stream) {
  return Fill(__func__, into, value, size, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr into, const void* from, size_t size) {
  return CopyToDevice(__func__, into, from, size, nullptr);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr into, const void* from, size_t size, CUstream stream) {
  return CopyToDevice(__func__, into, from, size, stream);
}

CUresult cuMemcpyDtoH(void* into, CUdeviceptr from, size_t size) {
  return CopyToHost(__func__, into, from, size, nullptr);
}

CUresult cuMemcpyDtoHAsync(void* into, CUdeviceptr from, size_t size, CUstream stream) {
  return CopyToHost(__func__, into, from, size, stream);
}

CUresult cuMemcpyDtoD(CUdeviceptr into, CUdeviceptr from, size_t size) {
  return CopyOnDevice(__func__, into, from, size, nullptr);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr into, CUdeviceptr from, size_t size, CUstream stream) {
  return CopyOnDevice(__func__, into, from, size, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
