// From the arguments NAME=FILE and NAME=VALUE to a request's inputs.
#pragma once

#include <string>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

struct InputArgument {
  v1::TensorSpec spec;
  // A path or a value.
  std::string text;
};

// Both a name and what follows it may hold '=', so an argument is split after the longest of the
// model's names that fits. Fails unless every input that the model needs is given, once.
Result<std::vector<InputArgument>> MatchInputs(const std::vector<std::string>& arguments,
                                               const v1::ModelInfo& model);

// Gives a tensor from ParseNpy the type that a model takes, unless that would change a value.
Result<> ConvertExactly(v1::Tensor& tensor, v1::DataType wanted);

// The file's array or the value, in the model's type.
Result<v1::Tensor> LoadInput(const InputArgument& input);

}  // namespace tensorlease::daemon
