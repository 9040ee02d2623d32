// What precedes the elements in a .npy file: a magic string, a version, a length, and a Python
// literal such as {'descr': '<f4', 'fortran_order': False, 'shape': (1, 16), }.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

inline constexpr v1::Reason kBadFile = v1::REASON_INVALID_REQUEST;

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct NpyHeader {
  // The byte order, kind and size of an element: "<f4".
  std::string descr;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// Takes the header off the front of `file`.
Result<NpyHeader> TakeNpyHeader(std::string_view& file);

std::string FormatNpyHeader(const NpyHeader& header);

}  // namespace tensorlease::daemon
