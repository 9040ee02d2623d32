#pragma once

#include <string>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// "boxes  FP32  [3, 4]".
std::string FormatHeading(const v1::Tensor& tensor);

// The elements of a tensor that passed CheckElements, in nested brackets, a row to a line. Above
// 1,000 elements, the middle of each long axis is left out.
std::string FormatElements(const v1::Tensor& tensor);

}  // namespace tensorlease::daemon
