// Tensors that are written on the command line: 3, 0.5, true, [[1, 2], [3, 4]], ["a", "b"], text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "cli/elements.h"

namespace tensorlease::daemon {

// Takes all that outputs are printed as: true, false, nan and inf too.
std::optional<ExactNumber> ParseElement(std::string_view word, const NumberType& type);

// Gives an unnamed tensor in the shape of the lists, with no dimensions if there is none.
Result<v1::Tensor> ParseLiteralTensor(const std::string& text, v1::DataType datatype);

}  // namespace tensorlease::daemon
