#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// Reads a file or a pipe to its end; "-" is standard input. Stops early once `is_hopeless` says so
// of the bytes read so far, since a file given by mistake may be huge or endless.
Result<std::string> ReadFile(const std::string& path, bool (*is_hopeless)(std::string_view));

// An `is_hopeless` for files that cannot be larger than this.
template <size_t kMostBytes>
bool IsLargerThan(std::string_view bytes) {
  return bytes.size() > kMostBytes;
}

}  // namespace tensorlease::daemon
