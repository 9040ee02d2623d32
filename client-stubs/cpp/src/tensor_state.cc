#include "tensor_state.h"

#include <array>
#include <cstring>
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

void TensorState::AwaitAccess(bool writes) const {
  if (writes && !writable) {
    throw Refusal(Reason::kInvalidRequest, "this tensor is a read-only view of the caller's data");
  }
  if (!lease) {
    return;
  }
  // A child may read the results that it inherited: their leases are never reused.
  if (writes || gpu != nullptr) {
    lease->origin.Check("lease");
  }
  CheckCurrent();
  if (!lease->origin.inherited()) {
    lease->ledger->Await(std::array{ToAccess(writes)});
    CheckCurrent();
  }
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
          .data = std::as_writable_bytes(std::span(*kept)).data(),
          .byte_size = kept->size(),
          .writable = true,
          .owner = std::move(kept)};
}

void CopyBytes(const TensorState& to, const TensorState& from) {
  const std::size_t size = from.byte_size;
  if (size == 0) {
    return;
  }
  if (from.gpu == nullptr && to.gpu == nullptr) {
    std::memmove(to.data, from.data, size);
  } else if (from.gpu == nullptr) {
    to.gpu->Upload(to.data, from.data, size);
  } else if (to.gpu == nullptr) {
    from.gpu->Download(to.data, from.data, size);
  } else if (to.gpu == from.gpu) {
    to.gpu->CopyWithin(to.data, from.data, size);
  } else {
    std::vector<std::byte> staged(size);
    from.gpu->Download(staged.data(), from.data, size);
    to.gpu->Upload(to.data, staged.data(), size);
  }
}

std::string BytesOf(const TensorState& tensor) {
  std::string bytes(tensor.byte_size, '\0');
  CopyBytes({.data = std::as_writable_bytes(std::span(bytes)).data()}, tensor);
  return bytes;
}

}  // namespace internal
}  // namespace tensorlease
