#include "base/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <array>

#include "base/text.h"

namespace tensorlease::daemon {

void StartLogging(const std::string& level) {
  const auto logger = std::make_shared<spdlog::logger>(
      "tensorlease", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l: %v");
  logger->set_level(spdlog::level::from_str(level));
  spdlog::set_default_logger(logger);
}

void LogFormatted(Severity severity, fmt::string_view format, fmt::format_args args) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  const auto level = kLevels.at(static_cast<size_t>(severity));
  if (spdlog::should_log(level)) {
    // Lines hold clients' names and Triton's words, which must not forge or erase other lines.
    spdlog::log(level, Printable(fmt::vformat(format, args)));
  }
}

}  // namespace tensorlease::daemon
