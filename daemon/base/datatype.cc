#include "base/datatype.h"

#include <algorithm>
#include <array>

namespace tensorlease::daemon {
namespace {

struct Row {
  v1::DataType datatype;
  std::string_view name;
  uint64_t element_size;
};

constexpr Row kUnknown = {v1::DATA_TYPE_UNSPECIFIED, "an unknown type", 0};
constexpr auto kRows = std::to_array<Row>({
    {v1::DATA_TYPE_BOOL, "BOOL", 1},
    {v1::DATA_TYPE_UINT8, "UINT8", 1},
    {v1::DATA_TYPE_UINT16, "UINT16", 2},
    {v1::DATA_TYPE_UINT32, "UINT32", 4},
    {v1::DATA_TYPE_UINT64, "UINT64", 8},
    {v1::DATA_TYPE_INT8, "INT8", 1},
    {v1::DATA_TYPE_INT16, "INT16", 2},
    {v1::DATA_TYPE_INT32, "INT32", 4},
    {v1::DATA_TYPE_INT64, "INT64", 8},
    {v1::DATA_TYPE_FP16, "FP16", 2},
    {v1::DATA_TYPE_FP32, "FP32", 4},
    {v1::DATA_TYPE_FP64, "FP64", 8},
    {v1::DATA_TYPE_BYTES, "BYTES", 0},
    {v1::DATA_TYPE_BF16, "BF16", 2},
});

template <typename Field>
Row Find(Field Row::* field, Field value) {
  const auto* row = std::ranges::find(kRows, value, field);
  return row == kRows.end() ? kUnknown : *row;
}

}  // namespace

std::string_view DataTypeName(v1::DataType datatype) {
  return Find(&Row::datatype, datatype).name;
}

v1::DataType DataTypeFromName(std::string_view name) {
  return Find(&Row::name, name).datatype;
}

uint64_t ElementSize(v1::DataType datatype) {
  return Find(&Row::datatype, datatype).element_size;
}

}  // namespace tensorlease::daemon
