// Printing and saving a model's outputs. Each tensor must have passed CheckElements.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// "boxes  FP32  [3, 4]".
std::string FormatHeading(const v1::Tensor& tensor);

// In nested brackets, a row to a line. Above 1,000 elements, the middle of each long axis is left
// out.
std::string FormatElements(const v1::Tensor& tensor);

// A tensor's name as part of a file's: '/', '%', control characters and a leading '.' are written
// as in a URL. So the file stays in its folder, and no two names give the same.
std::string FileStem(std::string_view tensor_name);

// Makes the folder if need be, and checks that it takes files: better known before a model runs.
Result<> PrepareFolder(const std::filesystem::path& folder);

// Replaces FOLDER/STEM`suffix`.npy all at once, and lists it. A link is replaced, not followed.
Result<> SaveOutput(const v1::Tensor& tensor, const std::filesystem::path& folder,
                    std::string_view suffix);

}  // namespace tensorlease::daemon
