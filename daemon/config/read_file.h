#pragma once

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <string>

#include "base/text.h"
#include "config/spelling.h"

namespace tensorlease::daemon {

// Reads a file or a pipe to its end; "-" is standard input. Stops early once `is_hopeless` says so
// of the bytes read so far, since a file given by mistake may be huge or endless.
Result<std::string> ReadFile(const std::string& path, auto is_hopeless) {
  const std::unique_ptr<FILE, int (*)(FILE*)> opened(
      path == "-" ? nullptr : std::fopen(path.c_str(), "re"), std::fclose);
  FILE* file = path == "-" ? stdin : opened.get();
  std::string bytes;
  std::array<char, 65536> chunk = {};
  while (file != nullptr && std::ferror(file) == 0) {
    if (std::feof(file) != 0 || is_hopeless(bytes)) {
      return bytes;
    }
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file));
  }
  return Mistake("cannot read '{}': {}", Printable(path), ErrnoText(errno));
}

}  // namespace tensorlease::daemon
