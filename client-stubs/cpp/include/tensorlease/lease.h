// Memory that the daemon owns and shares with Triton.
//
// A lease is given back when its handle, every Tensor and View of it, and every request that uses
// it are gone, in whatever order. It then waits in the client's pool for reuse. Every lease
// starts as zeros, whether it is new or not.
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

// A lease by size, for a caller who places tensors itself.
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

  // Lets go now rather than at destruction. Tensors and views stay good.
  void Release() const;
};

using Shapes = std::map<std::string, Shape, std::less<>>;

// The largest request that an Io must hold.
struct Layout {
  // Needed for inputs with dimensions that the model leaves open (one input's batch size serves
  // for the rest), and to include an optional input. An output of unknown size costs a copy
  // unless it is bounded here or in `byte_sizes`.
  Shapes shapes{};
  // Room, in bytes, for tensors whose shape does not give their size, such as strings.
  std::map<std::string, std::uint64_t, std::less<>> byte_sizes{};
  // Default: all.
  std::vector<std::string> outputs{};
  Placement placement{};
  // For tensors that lie elsewhere than `placement`.
  std::map<std::string, Placement, std::less<>> placements{};
  // Tensors that need no room here: inputs that you Bind, or that are small enough to travel in
  // the request.
  std::vector<std::string> without_room{};
  // Allows more rows than the model's `max_batch_size`, or none, and sets InferOptions::split on
  // every request.
  bool split = false;
};

// The inputs and outputs of one model, laid out in leases: write, Infer, read, and go round again.
class Io : public internal::Handle<internal::IoState> {
 public:
  using Handle::Handle;

  // An input, to fill in place. Waits for requests in flight that read it, but not for those
  // that timed out or were cancelled.
  Tensor operator[](std::string_view name) const;

  // Gives inputs smaller shapes, packed at the start of their room, without a call. If the model
  // batches, the other inputs take the new batch size too.
  void Reshape(const Shapes& shapes) const;
  // Copies a tensor into an input, which takes its shape. The way to set strings.
  void Write(std::string_view name, const Tensor& source) const;
  // Has Triton read an input from another of this client's leases, such as from another model's
  // output, until that input is next reshaped, written or bound.
  void Bind(std::string_view name, const Tensor& source) const;

  // Runs the model, once earlier requests have finished with this memory. The outputs lie in the
  // lease and are good until the next Infer: from then on their Tensors throw, and Views taken
  // earlier show whatever is there.
  Result Infer(const InferOptions& options = {}) const;
  Future InferAsync(const InferOptions& options = {}) const;

  // Says whether all requests have finished with this memory, having waited up to `timeout`.
  bool Settle(Duration timeout = kForever) const;

  // One for each placement in use.
  std::vector<LeaseInfo> leases() const;

  // Lets go now rather than at destruction. Tensors and views stay good, and requests run on.
  void Release() const;
};

// Several layouts in rotation, so that filling one frame overlaps inferring another.
class Ring : public internal::Handle<internal::RingState> {
 public:
  using Handle::Handle;

  // Waits for a slot that both you and Triton have finished with, and zeroes it, or throws
  // kTimeout. A slot comes back when its Io, Results, Tensors and Views are gone and its requests
  // have settled. One whose lease was lost, or whose model has changed, is leased anew.
  Io Acquire(Duration timeout = kForever) const;
};

}  // namespace tensorlease
