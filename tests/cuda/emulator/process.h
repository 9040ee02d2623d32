// The driver's state in one process: contexts, streams and mappings.
//
// It is stricter than a real driver. What CUDA leaves undefined, or what works only by luck, is a
// violation: the call fails, and so does the test.
#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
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

struct Capture {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  pid_t thread = 0;
  bool invalidated = false;
};

// A device's primary context, the only kind there is.
struct Context {
  int device = 0;
  CUdevice ordinal = 0;
  int retained = 0;
  CUresult sticky_error = CUDA_SUCCESS;
  WorkQueue work;
  // Set while one of its streams is being captured into a graph.
  std::optional<Capture> capture;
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

  // The calling thread's.
  static CUstreamCaptureMode& CaptureMode();
  // For a call that may wait for the device. Refuses it if a capture forbids that.
  void CheckNoCapture();
  void SynchronizeContext();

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
  void CheckMayOpen(AllocationId id, uid_t owner);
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

// Refuses memory that was not allocated or opened in this context.
void CheckDevice(const Context& context, const Mapping& mapping);

}  // namespace cuda_emulator
