#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// A tensor's name as part of a file's: '/', '%', control characters and a leading '.' are written
// as in a URL. So the file stays in its folder, and no two names give the same.
std::string FileStem(std::string_view tensor_name);

// Makes the folder if need be, and checks that it takes files: better known before a model runs.
Result<> PrepareFolder(const std::filesystem::path& folder);

// Replaces what is at `path`, all at once. A link there is replaced, not followed.
Result<> SaveFile(const std::filesystem::path& path, std::string_view bytes);

// Fails if standard output does not take what was printed: a full disk, or a reader that left.
Result<> FlushOutput();

}  // namespace tensorlease::daemon
