#include "upstream/tensor_size.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/datatype.h"
#include "base/text.h"
#include "broker/arithmetic.h"

namespace tensorlease::daemon {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are little-endian");

constexpr uint64_t kPrefixBytes = sizeof(uint32_t);

uint64_t ElementCount(Shape shape) {
  uint64_t count = 1;
  for (const int64_t dimension : shape) {
    count = Multiply(count, static_cast<uint64_t>(dimension));
  }
  return count;
}

// `bytes_at` gives the address of the length prefix at a position.
Result<uint64_t> WalkStrings(const v1::Tensor& tensor, uint64_t room, auto bytes_at) {
  const uint64_t count = ElementCount(ShapeOf(tensor));
  const auto malformed = [&](const std::string& fault) {
    return FailTensor(v1::REASON_TENSOR_MISMATCH, tensor.name(), "BYTES tensor {} of shape {}: {}",
                      Quoted(tensor.name()), FormatShape(ShapeOf(tensor)), fault);
  };
  uint64_t position = 0;
  for (uint64_t element = 0; element < count; ++element) {
    if (room - position < kPrefixBytes) {
      return malformed(
          fmt::format("its {} bytes end before the length prefix of element {}", room, element));
    }
    ASSIGN_OR_RETURN(prefix, bytes_at(position));
    uint32_t length = 0;
    std::memcpy(&length, prefix, sizeof length);
    position += kPrefixBytes;
    if (length > room - position) {
      return malformed(fmt::format("the length prefix of element {} says {} bytes, but {} are left",
                                   element, length, room - position));
    }
    position += length;
  }
  return position;
}

}  // namespace

std::optional<uint64_t> FixedByteSize(v1::DataType datatype, Shape shape) {
  if (std::ranges::any_of(shape, [](int64_t dimension) { return dimension < 0; })) {
    return std::nullopt;
  }
  const uint64_t count = ElementCount(shape);
  if (ElementSize(datatype) == 0 && count > 0) {
    return std::nullopt;
  }
  return Multiply(count, ElementSize(datatype));
}

uint64_t BytesOfZeros(const v1::Tensor& tensor) {
  const uint64_t empty_strings = Multiply(ElementCount(ShapeOf(tensor)), kPrefixBytes);
  return FixedByteSize(tensor.datatype(), ShapeOf(tensor)).value_or(empty_strings);
}

uint64_t BytesOfZeros(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors) {
  uint64_t total = 0;
  for (const v1::Tensor& tensor : tensors) {
    total = Add(total, BytesOfZeros(tensor));
  }
  return total;
}

std::vector<int64_t> ShapeInBatch(const Model& model, const v1::TensorSpec& spec,
                                  int64_t batch_size) {
  std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
  if (model.IsBatched(spec) && batch_size > 0) {
    shape.front() = batch_size;
  }
  return shape;
}

Result<uint64_t> MeasureStrings(const v1::Tensor& tensor, std::string_view data) {
  return WalkStrings(tensor, data.size(),
                     [&](uint64_t position) { return Result<const char*>(&data[position]); });
}

Result<uint64_t> MeasureStrings(const v1::Tensor& tensor, const Backing& backing) {
  // One read serves many short strings, and skips the middle of long ones.
  constexpr uint64_t kWindowBytes = uint64_t{16} << 10;
  const v1::Slice& slice = tensor.slice();
  std::string window;
  uint64_t window_start = 0;
  return WalkStrings(tensor, slice.byte_size(), [&](uint64_t position) -> Result<const char*> {
    if (position + kPrefixBytes > window_start + window.size()) {
      window_start = position;
      window.resize(std::min(kWindowBytes, slice.byte_size() - position));
      RETURN_IF_ERROR(backing.Read(slice.offset() + position, window));
    }
    return &window[position - window_start];
  });
}

}  // namespace tensorlease::daemon
