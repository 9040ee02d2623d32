// NumPy's .npy format. Both functions are pure.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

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

}  // namespace tensorlease::daemon
