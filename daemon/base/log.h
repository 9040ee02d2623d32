// Logging, without the cost of spdlog's headers in every file.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <utility>

namespace tensorlease::daemon {

enum class Severity : uint8_t { kDebug, kInfo, kWarning, kError };

// Logs to standard error from now on. `level` is "debug", "info", "warning" or "error".
// In systemd's journal, each line has its priority.
void StartLogging(const std::string& level);
void SetLogLevel(const std::string& level);

void LogFormatted(Severity severity, fmt::string_view format, fmt::format_args args);

template <typename... Args>
void Log(Severity severity, fmt::format_string<Args...> format, Args&&... args) {
  LogFormatted(severity, format, fmt::make_format_args(args...));
}

}  // namespace tensorlease::daemon
