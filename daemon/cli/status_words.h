// How the status screen and its verdict name things.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"

namespace tensorlease::daemon {

inline std::string Age(uint64_t millis) {
  return millis < 1000 ? "<1s" : FormatDuration(std::chrono::seconds(millis / 1000));
}

// "GPU-3f2a5c1e": enough of a UUID to find it in the table of memory.
inline std::string ShortMemoryName(const std::string& name) {
  return name.substr(0, name.find('-', std::string_view("GPU-").size()));
}

// Names need not be unique, so the id is always shown.
inline std::string SessionLabel(uint64_t id, const std::string& name) {
  return name.empty() ? fmt::format("#{}", id) : fmt::format("#{} {}", id, name);
}

}  // namespace tensorlease::daemon
