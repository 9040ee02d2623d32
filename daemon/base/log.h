// The daemon's log, on standard error. Any thread may write to it.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace tensorlease::daemon {

enum class Severity : uint8_t { kDebug, kInfo, kWarning, kError };

// `level` is "debug", "info", "warning" or "error", and `format` "text" or "json".
// In systemd's journal, each line has its priority and its fields.
void StartLogging(const std::string& level, const std::string& format = "text");
void SetLogStyle(const std::string& level, const std::string& format);

inline std::atomic<Severity> least_logged_severity = Severity::kInfo;

inline bool IsLogged(Severity severity) {
  return severity >= least_logged_severity.load(std::memory_order_relaxed);
}

// A structured field for programs to filter by. It repeats part of the message. Names are lower
// case.
struct LogField {
  std::string_view name;
  std::variant<std::string, uint64_t> value;
};
using LogFields = std::vector<LogField>;

void LogWithFields(Severity severity, std::string_view message, const LogFields& fields);

template <typename... Args>
void Log(Severity severity, fmt::format_string<Args...> format, Args&&... args) {
  if (IsLogged(severity)) {
    LogWithFields(severity, fmt::format(format, std::forward<Args>(args)...), {});
  }
}

}  // namespace tensorlease::daemon
