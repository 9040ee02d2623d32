#include "cli/convert.h"

#include "base/datatype.h"
#include "cli/elements.h"

namespace tensorlease::daemon {
namespace {

constexpr v1::Reason kMismatch = v1::REASON_TENSOR_MISMATCH;

// Refuses the pairs of types for which a conversion would be a guess.
Result<> CheckConvertible(const NumberType* from, const NumberType* to, v1::DataType wanted) {
  if (from == nullptr || to == nullptr) {
    return Fail(kMismatch, "it holds {}, but the model takes {}.",
                from == nullptr ? "strings" : from->numpy_name, DataTypeName(wanted));
  }
  if (from->datatype == v1::DATA_TYPE_BF16) {
    return Fail(kMismatch, "it holds raw bytes ('V2'), but the model takes {}. Save it as {}.",
                DataTypeName(wanted), to->numpy_name);
  }
  const bool may_be_bits =
      from->datatype == v1::DATA_TYPE_UINT16 || from->datatype == v1::DATA_TYPE_INT16;
  if (wanted == v1::DATA_TYPE_BF16 && may_be_bits) {
    return Fail(kMismatch,
                "it holds {}, which for BF16 may mean values or bit patterns. Save values as "
                "float32, and bit patterns as array.view('V2').",
                from->numpy_name);
  }
  return {};
}

Result<std::string> ConvertNumbers(const v1::Tensor& tensor, const NumberType& from,
                                   const NumberType& to) {
  const uint64_t from_size = ElementSize(from.datatype);
  const uint64_t to_size = ElementSize(to.datatype);
  const uint64_t count = tensor.data().size() / from_size;
  std::string data(count * to_size, '\0');
  for (uint64_t position = 0; position < count; ++position) {
    const ExactNumber value = from.load(&tensor.data()[position * from_size]);
    if (!to.store(value, &data[position * to_size])) {
      return Fail(kMismatch,
                  "it holds {}, and the model takes {}, which cannot hold {} (element {}) exactly. "
                  "If values may change, convert it to {} first.",
                  from.numpy_name, DataTypeName(to.datatype), from.format(value),
                  FormatIndex(Dimensions(tensor), position), to.numpy_name);
    }
  }
  return data;
}

}  // namespace

Result<v1::Tensor> ConvertExactly(v1::Tensor tensor, v1::DataType wanted) {
  if (tensor.datatype() != wanted && !tensor.data().empty()) {
    const NumberType* from = FindNumberType(tensor.datatype());
    const NumberType* to = FindNumberType(wanted);
    RETURN_IF_ERROR(CheckConvertible(from, to, wanted));
    auto data = ConvertNumbers(tensor, *from, *to);
    RETURN_IF_ERROR(data);
    tensor.set_data(std::move(*data));
  }
  tensor.set_datatype(wanted);
  return tensor;
}

}  // namespace tensorlease::daemon
