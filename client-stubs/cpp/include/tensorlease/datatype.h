#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

namespace tensorlease {

// With the batch dimension, if the model batches.
using Shape = std::vector<std::int64_t>;

enum class DataType : std::uint8_t {
  kUnspecified = 0,
  kBool = 1,
  kUint8 = 2,
  kUint16 = 3,
  kUint32 = 4,
  kUint64 = 5,
  kInt8 = 6,
  kInt16 = 7,
  kInt32 = 8,
  kInt64 = 9,
  kFp16 = 10,
  kFp32 = 11,
  kFp64 = 12,
  kBytes = 13,  // Strings.
  kBf16 = 14,
};

// Triton's name for a type, such as "FP32".
std::string ToString(DataType datatype);

// 0 for kBytes, whose elements vary in size.
std::size_t ElementSize(DataType datatype);

// C++20 has no 16-bit floats. These carry the bits; std::bit_cast converts to a type of your own.
struct Fp16 {
  std::uint16_t bits;
  friend bool operator==(Fp16, Fp16) = default;
};
struct Bf16 {
  std::uint16_t bits;
  friend bool operator==(Bf16, Bf16) = default;
};

namespace internal {

template <typename T, typename... Candidates>
concept OneOf = (std::is_same_v<std::remove_const_t<T>, Candidates> || ...);

}  // namespace internal

// A type that a tensor can hold. Plain char is excluded, since its sign depends on the platform.
template <typename T>
concept Element = internal::OneOf<T, float, double, Fp16, Bf16> ||
                  (std::is_integral_v<T> && sizeof(T) <= 8 && !internal::OneOf<T, char>);

template <Element T>
constexpr DataType DataTypeOf() {
  if constexpr (internal::OneOf<T, bool>) {
    return DataType::kBool;
  } else if constexpr (internal::OneOf<T, Fp16>) {
    return DataType::kFp16;
  } else if constexpr (internal::OneOf<T, Bf16>) {
    return DataType::kBf16;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DataType::kFp32 : DataType::kFp64;
  } else if constexpr (sizeof(T) == 1) {
    return std::is_signed_v<T> ? DataType::kInt8 : DataType::kUint8;
  } else if constexpr (sizeof(T) == 2) {
    return std::is_signed_v<T> ? DataType::kInt16 : DataType::kUint16;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? DataType::kInt32 : DataType::kUint32;
  } else {
    return std::is_signed_v<T> ? DataType::kInt64 : DataType::kUint64;
  }
}

}  // namespace tensorlease
