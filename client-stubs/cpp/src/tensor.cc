#include "tensorlease/tensor.h"

#include <bit>
#include <cstring>
#include <limits>

#include "messages.h"
#include "tensor_state.h"
#include "tensorlease/request.h"

namespace tensorlease {
namespace {

using internal::Describe;
using internal::MakeTensor;
using internal::Refusal;
using internal::TensorState;

static_assert(std::endian::native == std::endian::little, "tensors are little-endian");

// What precedes each string of a BYTES tensor.
using Length = std::uint32_t;

// What a view of a lease's private copy keeps.
struct PrivateView {
  std::shared_ptr<const TensorState> tensor;
  std::shared_ptr<const void> use;
};

// Whether they may map the same bytes at different addresses, so that an overlap is undetectable.
bool MayBeMappedTwice(const TensorState& one, const TensorState& other) {
  return (one.attached && (other.attached || other.lease)) || (other.attached && one.lease);
}

Error WrongCount(DataType datatype, const Shape& shape, std::size_t expected, std::size_t given,
                 const std::string& unit) {
  return Refusal(Reason::kTensorMismatch, Describe(datatype, shape) + " takes " +
                                              std::to_string(expected) + " " + unit + ", but " +
                                              std::to_string(given) + " were given");
}

// Borrowed memory is never written: `writable` stays false.
std::byte* Borrowed(const void* data) {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

void CheckType(const TensorState& tensor, DataType wanted) {
  if (tensor.datatype != wanted) {
    throw Refusal(Reason::kTensorMismatch, "this tensor is " +
                                               Describe(tensor.datatype, tensor.shape) +
                                               ", and cannot be used as " + ToString(wanted));
  }
}

}  // namespace

Tensor Tensor::FromBytes(DataType datatype, Shape shape, std::span<const std::byte> bytes,
                         std::shared_ptr<const void> owner) {
  const std::size_t expected = internal::ByteSize(datatype, shape);
  if (datatype != DataType::kBytes && bytes.size() != expected) {
    throw WrongCount(datatype, shape, expected, bytes.size(), "bytes");
  }
  return MakeTensor({.datatype = datatype,
                     .shape = std::move(shape),
                     .data = Borrowed(bytes.data()),
                     .byte_size = bytes.size(),
                     .owner = std::move(owner)});
}

Tensor Tensor::FromStrings(const std::vector<std::string>& strings, Shape shape) {
  const std::size_t expected = internal::ElementCount(DataType::kBytes, shape);
  if (strings.size() != expected) {
    throw WrongCount(DataType::kBytes, shape, expected, strings.size(), "strings");
  }
  std::string bytes;
  for (const std::string& string : strings) {
    if (string.size() > std::numeric_limits<Length>::max()) {
      throw Refusal(Reason::kLimitExceeded, "a string in a tensor must be shorter than 4 GiB");
    }
    const auto length = static_cast<Length>(string.size());
    bytes.resize(bytes.size() + sizeof length);
    std::memcpy(&bytes[bytes.size() - sizeof length], &length, sizeof length);
    bytes += string;
  }
  return MakeTensor(internal::OnHeap(std::move(bytes), DataType::kBytes, std::move(shape)));
}

Tensor Tensor::FromDevice(DataType datatype, Shape shape, const void* pointer, int device) {
  if (datatype == DataType::kBytes) {
    throw Refusal(Reason::kTensorMismatch,
                  "the shape of a BYTES tensor does not give its size. Use Tensor::FromStrings.");
  }
  const std::size_t byte_size = internal::ByteSize(datatype, shape);
  return MakeTensor({.datatype = datatype,
                     .shape = std::move(shape),
                     .data = Borrowed(pointer),
                     .byte_size = byte_size,
                     .gpu = &internal::Gpu::ByOrdinal(device)});
}

DataType Tensor::datatype() const {
  return StateOf(*this)->datatype;
}

Shape Tensor::shape() const {
  return StateOf(*this)->shape;
}

std::size_t Tensor::element_count() const {
  return internal::ElementCount(datatype(), StateOf(*this)->shape);
}

std::size_t Tensor::byte_size() const {
  return StateOf(*this)->byte_size;
}

std::optional<int> Tensor::device() const {
  const internal::Gpu* gpu = StateOf(*this)->gpu;
  return gpu != nullptr ? std::optional(gpu->ordinal()) : std::nullopt;
}

std::optional<std::uint64_t> Tensor::lease_id() const {
  const internal::Hold& lease = StateOf(*this)->lease;
  return lease ? std::optional(lease->info.id) : std::nullopt;
}

View<const std::byte> Tensor::Bytes() const {
  return {Reach<const std::byte>(Side::kHost), byte_size()};
}

View<std::byte> Tensor::MutableBytes() const {
  return {Reach<std::byte>(Side::kHost), byte_size()};
}

std::shared_ptr<void> Tensor::Reach(Side side, std::optional<DataType> datatype,
                                    bool writes) const {
  const auto& state = StateOf(*this);
  if (datatype) {
    CheckType(*state, *datatype);
  }
  if (side == Side::kHost && state->gpu != nullptr) {
    throw Refusal(Reason::kInvalidRequest,
                  "this tensor lies on a GPU. Use DevicePointer, ToVector or CopyFrom.");
  }
  if (side == Side::kDevice && state->gpu == nullptr) {
    throw Refusal(Reason::kInvalidRequest, "this tensor lies in host memory. Use Values.");
  }
  internal::Extent elements = state->Reach(writes);
  if (side == Side::kDevice && state->lease) {
    state->lease->exposed = true;
  }
  if (elements.private_use) {
    return {std::make_shared<PrivateView>(PrivateView{state, std::move(elements.private_use)}),
            elements.data};
  }
  return {state, elements.data};
}

Tensor Tensor::OnHost() const {
  const TensorState& state = *StateOf(*this);
  if (state.gpu == nullptr) {
    return *this;
  }
  return MakeTensor(
      internal::OnHeap(BytesOf(state.Reach(/*writes=*/false)), state.datatype, state.shape));
}

std::vector<std::string> Tensor::ToStrings() const {
  CheckType(*StateOf(*this), DataType::kBytes);
  const View<const std::byte> bytes = OnHost().Bytes();
  std::span<const std::byte> rest = bytes;
  std::vector<std::string> strings;
  for (const std::size_t count = element_count(); strings.size() < count;) {
    Length length = 0;
    if (rest.size() >= sizeof length) {
      std::memcpy(&length, rest.data(), sizeof length);
    }
    if (rest.size() < sizeof length + length) {
      throw Refusal(Reason::kTensorMismatch,
                    "string " + std::to_string(strings.size()) + " of " +
                        Describe(datatype(), shape()) +
                        " has a length prefix that reaches beyond the tensor's end");
    }
    std::string& string = strings.emplace_back(length, '\0');
    std::memcpy(string.data(), rest.subspan(sizeof length).data(), length);
    rest = rest.subspan(sizeof length + length);
  }
  return strings;
}

void Tensor::CopyFrom(const Tensor& source) const {
  const TensorState& to = *StateOf(*this);
  const TensorState& from = *StateOf(source);
  if (from.datatype != to.datatype || from.shape != to.shape) {
    throw Refusal(Reason::kTensorMismatch, "cannot copy " + Describe(from.datatype, from.shape) +
                                               " into " + Describe(to.datatype, to.shape));
  }
  if (from.byte_size > to.byte_size) {
    throw Refusal(Reason::kSliceOutOfRange, "cannot copy " + std::to_string(from.byte_size) +
                                                " bytes of strings into room for " +
                                                std::to_string(to.byte_size));
  }
  const internal::Extent read = from.Reach(/*writes=*/false);
  const internal::Extent written = to.Reach(/*writes=*/true);
  if (MayBeMappedTwice(to, from)) {
    std::string staged = BytesOf(read);
    CopyBytes(written, internal::ExtentOf(staged));
  } else {
    CopyBytes(written, read);
  }
}

Tensor Result::operator[](std::string_view name) const {
  const auto found = outputs.find(name);
  if (found == outputs.end()) {
    throw Refusal(Reason::kTensorUnknown,
                  "the result has no output " + internal::Quoted(name) + "; it has " +
                      internal::ListNames(outputs),
                  name);
  }
  return found->second;
}

}  // namespace tensorlease
