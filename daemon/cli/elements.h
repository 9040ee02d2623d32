// The single elements of a tensor whose bytes are inline.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "broker/model.h"

namespace tensorlease::daemon {

// Holds every value of every type exactly.
using ExactNumber = long double;

// One of Triton's types other than BYTES.
struct NumberType {
  v1::DataType datatype;
  // As in the header of a .npy file, without the byte order: "f4".
  std::string_view npy_code;
  // As NumPy's users write it: "float32".
  std::string_view numpy_name;
  ExactNumber (*load)(const char* element);
  // False if the type cannot hold the value exactly.
  bool (*store)(ExactNumber value, char* element);
  // To the type's precision, ties to even. Null for whole numbers, which are never rounded.
  ExactNumber (*round)(ExactNumber value);
  std::string (*format)(ExactNumber value);
};

// Null if there is none.
const NumberType* FindNumberType(v1::DataType datatype);
const NumberType* FindNumberType(std::string_view npy_code);

// The shape's product, times `element_size`. Nothing if a dimension is negative, or on overflow.
std::optional<uint64_t> ShapeProduct(Shape shape, uint64_t element_size = 1);

// Fails unless the tensor's bytes are exactly the elements of its type and shape.
Result<> CheckElements(const v1::Tensor& tensor);

// Takes the whole elements off the front of a BYTES tensor's data.
std::vector<std::string_view> TakeStrings(std::string_view& data);

void AppendString(std::string_view element, std::string& data);

// Where the element at a row-major position is: "[0, 3]".
std::string FormatIndex(Shape shape, uint64_t position);

// A little-endian number of up to 4 bytes.
uint32_t LoadUnsigned(std::string_view bytes);
void AppendUnsigned(uint32_t value, size_t byte_count, std::string& bytes);

}  // namespace tensorlease::daemon
