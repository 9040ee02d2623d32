#pragma once

#include "base/result.h"

namespace tensorlease::daemon {

// Gives a tensor from ParseNpy the type that a model takes, unless that would change a value.
Result<v1::Tensor> ConvertExactly(v1::Tensor tensor, v1::DataType wanted);

}  // namespace tensorlease::daemon
