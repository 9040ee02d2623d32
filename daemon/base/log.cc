#include "base/log.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

bool logs_to_journal = false;

// The variable alone is no proof: it is inherited by programs whose output is redirected.
bool StderrIsJournal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat file = {};
  return stream != nullptr && fstat(STDERR_FILENO, &file) == 0 &&
         stream == fmt::format("{}:{}", file.st_dev, file.st_ino);
}

}  // namespace

void StartLogging(const std::string& level) {
  const auto logger = std::make_shared<spdlog::logger>(
      "tensorlease", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logs_to_journal = StderrIsJournal();
  logger->set_pattern(logs_to_journal ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  spdlog::set_default_logger(logger);
  SetLogLevel(level);
}

void SetLogLevel(const std::string& level) {
  spdlog::default_logger_raw()->set_level(spdlog::level::from_str(level));
}

void LogFormatted(Severity severity, fmt::string_view format, fmt::format_args args) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  constexpr std::array kPriorities = {LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR};
  const auto index = static_cast<size_t>(severity);
  const auto level = kLevels.at(index);
  if (spdlog::should_log(level)) {
    // Lines hold clients' names and Triton's words, which must not forge or erase other lines.
    const std::string line = Printable(fmt::vformat(format, args));
    spdlog::log(level, logs_to_journal ? fmt::format("<{}>{}", kPriorities.at(index), line) : line);
  }
}

}  // namespace tensorlease::daemon
