// NumPy's .npy format: a magic string, a version, a length, a Python literal of that length such as
// {'descr': '<f4', 'fortran_order': False, 'shape': (1, 16), }, and the elements.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"
#include "broker/model.h"

namespace tensorlease::daemon {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Gives the array as an unnamed tensor, its bytes inline and as Triton takes them. Strings become
// BYTES, those of Unicode as UTF-8, and raw pairs of bytes ('V2') become BF16. Safe on any input.
Result<v1::Tensor> ParseNpy(std::string_view file);

struct NpyFile {
  std::string bytes;
  // NumPy's fixed-width strings cannot end in NUL, and are each as wide as the longest. Strings
  // that they would damage or blow up are saved as objects, which need allow_pickle=True.
  bool pickled = false;
};

// For a tensor that passed CheckElements. BF16, which NumPy lacks, is widened to float32.
NpyFile FormatNpy(const v1::Tensor& tensor);

// All that precedes the elements. `descr` is their byte order, kind and size: "<f4".
std::string FormatNpyHeader(std::string_view descr, Shape shape);

}  // namespace tensorlease::daemon
