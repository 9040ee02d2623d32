#include "tensor_state.h"

#include <array>
#include <string_view>
#include <utility>

#include "messages.h"

namespace tensorlease {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t element_size;
};

TypeFacts FactsOf(DataType datatype) {
  // In the order of DataType's values.
  constexpr auto kTypes = std::to_array<TypeFacts>({
      {"an unknown type", 0},
      {"BOOL", 1},
      {"UINT8", 1},
      {"UINT16", 2},
      {"UINT32", 4},
      {"UINT64", 8},
      {"INT8", 1},
      {"INT16", 2},
      {"INT32", 4},
      {"INT64", 8},
      {"FP16", 2},
      {"FP32", 4},
      {"FP64", 8},
      {"BYTES", 0},
      {"BF16", 2},
  });
  const auto index = static_cast<std::size_t>(datatype);
  return kTypes.at(index < kTypes.size() ? index : 0);
}

}  // namespace

std::string ToString(DataType datatype) {
  return std::string(FactsOf(datatype).name);
}

std::size_t ElementSize(DataType datatype) {
  return FactsOf(datatype).element_size;
}

namespace internal {
namespace {

std::size_t Product(std::size_t first, DataType datatype, const Shape& shape) {
  std::size_t product = first;
  for (const std::int64_t dimension : shape) {
    if (dimension < 0 || __builtin_mul_overflow(product, dimension, &product)) {
      throw Refusal(Reason::kTensorMismatch,
                    Describe(datatype, shape) +
                        (dimension < 0 ? " has a negative dimension" : " is too large to exist"));
    }
  }
  return product;
}

}  // namespace

std::size_t ElementCount(DataType datatype, const Shape& shape) {
  return Product(1, datatype, shape);
}

std::size_t ByteSize(DataType datatype, const Shape& shape) {
  return Product(ElementSize(datatype), datatype, shape);
}

Access TensorState::ToAccess(bool writes) const {
  return {.lease = lease->info.id,
          .offset = static_cast<std::uint64_t>(data - lease->memory.get()),
          .byte_size = byte_size,
          .writes = writes};
}

void TensorState::CheckCurrent() const {
  if (rounds && *rounds != round) {
    throw Refusal(Reason::kInvalidRequest,
                  "this output was overwritten by a later Infer of its Io. Copy what you need "
                  "before that, or use a Ring.");
  }
}

bool TensorState::AwaitAccess(bool writes, Deadline deadline, const std::stop_token& cancel) const {
  if (writes && !writable) {
    throw Refusal(Reason::kInvalidRequest, "this tensor is a read-only view of the caller's data");
  }
  if (!lease) {
    return false;
  }
  // A child may read the results that it inherited: their leases are never reused.
  if (writes || gpu != nullptr) {
    lease->origin.Check("lease");
  }
  CheckCurrent();
  if (lease->origin.inherited()) {
    return false;
  }
  const Access access = ToAccess(writes);
  // Reading an abandoned request's output has to wait until Triton has written it.
  const bool can_go_around = writes || lease->private_copy.Overlaps(access);
  const Obstacle obstacle = lease->pins->AwaitAtMost(
      can_go_around ? Obstacle::kAbandonedRequest : Obstacle::kNone, access, deadline, cancel);
  CheckCurrent();
  return obstacle != Obstacle::kNone || lease->private_copy.Overlaps(access);
}

Extent TensorState::Reach(bool writes, Deadline deadline, const std::stop_token& cancel) const {
  return AwaitAccess(writes, deadline, cancel) ? lease->private_copy.Take(ToAccess(writes))
                                               : extent();
}

Tensor MakeTensor(TensorState state) {
  return Tensor(std::make_shared<const TensorState>(std::move(state)));
}

TensorState InLease(Hold lease, std::size_t offset, std::size_t byte_size, DataType datatype,
                    Shape shape) {
  return {.datatype = datatype,
          .shape = std::move(shape),
          .data = lease->memory.get() + offset,
          .byte_size = byte_size,
          .gpu = lease->gpu,
          .writable = true,
          .lease = std::move(lease)};
}

TensorState OnHeap(std::string bytes, DataType datatype, Shape shape) {
  auto kept = std::make_shared<std::string>(std::move(bytes));
  return {.datatype = datatype,
          .shape = std::move(shape),
          .data = ExtentOf(*kept).data,
          .byte_size = kept->size(),
          .writable = true,
          .owner = std::move(kept)};
}

}  // namespace internal
}  // namespace tensorlease
