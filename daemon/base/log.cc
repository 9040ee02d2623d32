#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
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

// Never destroyed, since gRPC's threads may log while the process exits.
spdlog::logger& Logger() {
  static auto* const kLogger =
      new spdlog::logger("tensorlease", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return *kLogger;
}

}  // namespace

void StartLogging(const std::string& level) {
  logs_to_journal = StderrIsJournal();
  Logger().set_pattern(logs_to_journal ? "%v" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  SetLogLevel(level);
}

void SetLogLevel(const std::string& level) {
  Logger().set_level(spdlog::level::from_str(level));
}

void LogFormatted(Severity severity, fmt::string_view format, fmt::format_args args) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  constexpr std::array kPriorities = {LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR};
  const auto index = static_cast<size_t>(severity);
  const auto level = kLevels.at(index);
  if (Logger().should_log(level)) {
    // Lines hold clients' names and Triton's words, which must not forge or erase other lines.
    const std::string line = Printable(fmt::vformat(format, args));
    Logger().log(level,
                 logs_to_journal ? fmt::format("<{}>{}", kPriorities.at(index), line) : line);
  }
}

}  // namespace tensorlease::daemon
