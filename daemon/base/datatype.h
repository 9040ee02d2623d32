#pragma once

#include <cstdint>
#include <string_view>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// Triton's name for a type: "FP32", "BYTES".
std::string_view DataTypeName(v1::DataType datatype);

// UNSPECIFIED for a name that is not one of Triton's.
v1::DataType DataTypeFromName(std::string_view name);

// 0 for BYTES, whose elements vary in size, and for a type that is not known.
uint64_t ElementSize(v1::DataType datatype);

}  // namespace tensorlease::daemon
