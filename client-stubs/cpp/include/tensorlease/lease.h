// Memory that the daemon owns and shares with Triton.
//
// A lease is released once its handle, its Tensors and Views, and the requests that use it are all
// gone, in any order. The client's pool then keeps it for reuse. Every lease starts as zeros, even
// a reused one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tensorlease/datatype.h"
#include "tensorlease/handle.h"
#include "tensorlease/request.h"
#include "tensorlease/tensor.h"

namespace tensorlease {

enum class Memory : std::uint8_t {
  kHost = 1,
  kCuda = 2,
  kAuto = 3,  // kCuda where this process, the daemon and Triton can share it, else kHost.
};

struct Placement {
  Memory memory = Memory::kHost;
  // A GPU: its ordinal in this process, or its UUID as nvidia-smi prints it.
  std::variant<int, std::string> device = 0;
};

struct LeaseInfo {
  std::uint64_t id = 0;
  // May be more than was asked for.
  std::uint64_t byte_size = 0;
  // kHost or kCuda.
  Memory memory = Memory::kHost;
  // kHost: the file.
  std::string path;
  // kCuda: the GPU's UUID.
  std::string device;
  // Why kAuto gave host memory, if it did.
  std::string fallback_reason;
  // kCuda: the 64 bytes by which another process opens the memory. Not in Client::ListLeases.
  std::string cuda_ipc_handle{};
};

// Raw memory, for a caller who lays out tensors itself.
class RawLease : public internal::Handle<internal::RawLeaseState> {
 public:
  using Handle::Handle;

  LeaseInfo info() const;

  // A tensor at `offset`, to pass as an input or as RequestedOutput::into. The shape of a kBytes
  // tensor does not give its size, so that one needs `byte_size`.
  Tensor Slice(DataType datatype, Shape shape, std::size_t offset = 0,
               std::size_t byte_size = 0) const;
  // All the bytes that were asked for, as a kUint8 tensor.
  Tensor Whole() const;

  // Releases the lease now, rather than at destruction. Tensors and views stay valid.
  void Release() const;
};

using Shapes = std::map<std::string, Shape, std::less<>>;

// The largest request that an Io must hold.
struct Layout {
  // The largest shapes. Give them for inputs with variable dimensions (one input's batch size
  // applies to the rest), and to include an optional input. An output of variable size is copied
  // unless it has a bound here or in `byte_sizes`. If it outgrows that, Infer throws
  // kOutputTooSmall.
  Shapes shapes{};
  // Room, in bytes, for tensors whose shape does not give their size, such as strings.
  std::map<std::string, std::uint64_t, std::less<>> byte_sizes{};
  // Default: all.
  std::vector<std::string> outputs{};
  Placement placement{};
  // Overrides `placement` for single tensors.
  std::map<std::string, Placement, std::less<>> placements{};
  // Tensors that need no room here: inputs that you Bind, or that are small enough to travel in
  // the request.
  std::vector<std::string> without_room{};
  // Allows more rows than the model's `max_batch_size`, or none, and sets InferOptions::split on
  // every request.
  bool split = false;
};

// The inputs and outputs of one model, laid out in leases. Write the inputs, call Infer and read
// the outputs, as often as needed.
//
// After a timeout or a cancellation, Triton may still use the memory. Writes and new views then go
// to a private copy, and inputs that you do not write keep their values. The next Infer waits for
// Triton, within its own timeout, and copies the writes in. Older views and attached tensors still
// point to the lease, so do not write through them until Settle returns true.
class Io : public internal::Handle<internal::IoState> {
 public:
  using Handle::Handle;

  // Returns an input, to fill in place. Waits for the futures and streams that are reading it, but
  // not for those that timed out or were cancelled. A stream reads until it ends or is dropped.
  Tensor operator[](std::string_view name) const;

  // Gives inputs smaller shapes, without a call to the daemon. If the model batches, the other
  // inputs take the new batch size too.
  void Reshape(const Shapes& shapes) const;
  // Copies a tensor into an input, which takes its shape. Use this to set strings.
  void Write(std::string_view name, const Tensor& source) const;
  // Makes an input refer to a tensor in another of this client's leases, such as another model's
  // output. That lasts until the input is next reshaped, written or bound.
  void Bind(std::string_view name, const Tensor& source) const;

  // Runs the model, once earlier requests have finished with this memory. The outputs are in the
  // lease, and are valid until the next Infer. After that their Tensors throw, and Views that were
  // taken earlier show the new contents.
  Result Infer(const InferOptions& options = {}) const;
  Future InferAsync(const InferOptions& options = {}) const;

  // Waits up to `timeout` for all requests to finish with this memory. Returns whether they have.
  bool Settle(Duration timeout = kForever) const;

  // One for each placement in use.
  std::vector<LeaseInfo> leases() const;

  // Releases the lease now, rather than at destruction. Tensors and views stay valid, and requests
  // keep running.
  void Release() const;
};

// Several layouts in rotation, so that filling one frame overlaps inferring another.
class Ring : public internal::Handle<internal::RingState> {
 public:
  using Handle::Handle;

  // Waits for a free slot and zeroes it, or throws kTimeout. A slot is free when its Io, Results,
  // Tensors and Views are destroyed and its requests have settled. Finish your own GPU work on it
  // before then. A slot gets a new lease if its lease was lost or the model has changed.
  Io Acquire(Duration timeout = kForever) const;
};

}  // namespace tensorlease
