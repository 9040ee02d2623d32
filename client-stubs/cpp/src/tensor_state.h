#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>

#include "deadline.h"
#include "extent.h"
#include "gpu.h"
#include "pin_table.h"
#include "region.h"
#include "tensorlease/tensor.h"

namespace tensorlease::internal {

// Counts the requests of one Io, each of which overwrites the outputs of the last.
using RoundCounter = std::shared_ptr<std::atomic<std::uint64_t>>;

struct TensorState {
  DataType datatype{};
  Shape shape;
  std::byte* data = nullptr;
  // For kBytes this may be more than the strings take.
  std::size_t byte_size = 0;
  // Null for host memory.
  const Gpu* gpu = nullptr;
  bool writable = false;
  // Whether it is a mapping of its own of some lease, from Attach.
  bool attached = false;

  // What keeps `data` valid: one of these, or neither if it is borrowed.
  Hold lease;
  std::shared_ptr<const void> owner;

  // For an output of an Io: it is good while the counter stays at `round`.
  RoundCounter rounds;
  std::uint64_t round = 0;

  bool IsIn(const PinTable& pins) const { return lease && lease->pins == &pins; }
  // Only for a tensor in a lease.
  Access ToAccess(bool writes) const;
  // Throws if it is an output that a later request has overwritten.
  void CheckCurrent() const;
  // Waits for conflicting requests, or throws. Returns whether the caller must use the lease's
  // private copy.
  bool AwaitAccess(bool writes, Deadline deadline = {}, const std::stop_token& cancel = {}) const;
  // Waits likewise, and gives the elements where the caller may touch them.
  Extent Reach(bool writes, Deadline deadline = {}, const std::stop_token& cancel = {}) const;
  // The elements at `data`, whatever else uses them.
  Extent extent() const { return {.data = data, .size = byte_size, .gpu = gpu}; }
};

// Both throw if a dimension is negative or the product overflows.
std::size_t ElementCount(DataType datatype, const Shape& shape);
std::size_t ByteSize(DataType datatype, const Shape& shape);

Tensor MakeTensor(TensorState state);
TensorState InLease(Hold lease, std::size_t offset, std::size_t byte_size, DataType datatype,
                    Shape shape);
TensorState OnHeap(std::string bytes, DataType datatype, Shape shape);

}  // namespace tensorlease::internal
