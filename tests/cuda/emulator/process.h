// The driver's state in one process: contexts, streams and mappings.
//
// It is stricter than a real driver. What CUDA leaves undefined, or what works only by luck, is a
// violation: the call fails, and so does the test.
#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "machine.h"
#include "work_queue.h"

namespace cuda_emulator {

// Thrown to end a call with an error.
struct Refusal {
  CUresult status = CUDA_ERROR_UNKNOWN;
  // The rule that the caller broke; empty if a correct program can get this error too.
  std::string violation;
};

// A device's primary context, the only kind there is.
struct Context {
  int device = 0;
  CUdevice ordinal = 0;
  int retained = 0;
  CUresult sticky_error = CUDA_SUCCESS;
  WorkQueue work;
};

// An allocation that this process made or opened. Its device address faults when the host touches
// it; the bytes are mapped elsewhere.
struct Mapping {
  AllocationId id;
  Role role = Role::kExporter;
  Context* context = nullptr;
  CUdeviceptr base = 0;
  std::span<char> bytes;
  int opened = 1;
};

struct BoundStream {
  Context* context = nullptr;
  Stream stream;
};

class Process {
 public:
  // Runs the body of an API function: one at a time, after any injected fault, and on record.
  static CUresult Call(std::string_view function, const std::function<void(Process&)>& body);

  void Initialize();
  int DeviceCount() const;
  Context& ContextOf(CUdevice ordinal);

  void Retain(Context& context);
  void Release(Context& context);
  // The calling thread's contexts; the last is current.
  static std::vector<Context*>& Stack();
  // Both refuse a context that was released. Current refuses one with a sticky error too.
  Context& Live(CUcontext handle);
  Context& Current();

  CUstream CreateStream(unsigned flags);
  void DestroyStream(CUstream handle);
  BoundStream Resolve(CUstream handle);

  size_t FreeBytes();
  CUdeviceptr Allocate(size_t size);
  void Free(CUdeviceptr base);
  AllocationId Export(CUdeviceptr base);
  CUdeviceptr Open(AllocationId id);
  void Close(CUdeviceptr base);

  // The mapping that holds an address, or null.
  Mapping* Find(CUdeviceptr address);
  // The mapping that holds all of a range.
  Mapping& Holding(CUdeviceptr address, size_t size);

 private:
  void Run(std::string_view function, const std::optional<Fault>& fault,
           const std::function<void(Process&)>& body);
  Mapping& Whole(CUdeviceptr base, Role role);
  Mapping& Map(AllocationId id, Role role, size_t size);
  void Unmap(Mapping mapping);

  Machine machine_;
  // The process that called cuInit. A child that it forks cannot use CUDA.
  pid_t initialized_by_ = 0;
  int device_count_ = 0;
  std::array<Context, kDeviceCount> contexts_;
  std::map<CUstream, BoundStream> streams_;
  uint64_t next_stream_ = uint64_t{1} << 32;
  std::map<CUdeviceptr, Mapping> mappings_;
};

// Refuses memory of another device than the context's.
void CheckDevice(const Context& context, int device);

}  // namespace cuda_emulator
