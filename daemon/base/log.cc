#include "base/log.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>
#include <fmt/chrono.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <syslog.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/json.hpp>
#include <cstdio>
#include <cstdlib>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames = {"debug", "info", "warning", "error"};
constexpr std::array kPriorities = {LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERR};

std::atomic<bool> logs_json = false;
bool logs_to_journal = false;
// Never closed, since gRPC's threads may log while the process exits.
int journal_socket = -1;

// Standard error cannot carry fields, so this speaks the journal's own protocol. No value has a
// line break, which would start another field.
bool SendToJournal(int priority, const std::string& line, const LogFields& fields) {
  std::string entry =
      fmt::format("MESSAGE={}\nPRIORITY={}\nSYSLOG_IDENTIFIER=tensorlease\n", line, priority);
  for (const auto& [name, value] : fields) {
    const std::string text =
        std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
    entry += fmt::format("TENSORLEASE_{}={}\n", absl::AsciiStrToUpper(std::string(name)),
                         Printable(text));
  }
  const sockaddr_un journal = {AF_UNIX, "/run/systemd/journal/socket"};
  return sendto(journal_socket, entry.data(), entry.size(), MSG_NOSIGNAL,
                reinterpret_cast<const sockaddr*>(&journal), sizeof journal) > 0;
}

std::string JsonLine(std::string_view level, std::string_view message, const LogFields& fields) {
  boost::json::object line;
  line["time"] = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone());
  line["level"] = level;
  line["message"] = Printable(message);
  for (const auto& [name, value] : fields) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      line[name] = ValidUtf8(*text);
    } else {
      line[name] = std::get<uint64_t>(value);
    }
  }
  // Of the characters that JSON lets pass, Printable escapes all but DEL as JSON would.
  return Printable(absl::StrReplaceAll(boost::json::serialize(line), {{"\x7f", "\\u007f"}}));
}

std::string LocalTimeNow() {
  const timespec now = absl::ToTimespec(absl::Now());
  return fmt::format("{:%F %T}.{:03}", fmt::localtime(now.tv_sec), now.tv_nsec / 1'000'000);
}

}  // namespace

void StartLogging(const std::string& level, const std::string& format) {
  // Compare the file too, because programs whose output is redirected still inherit the variable.
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat file = {};
  logs_to_journal = stream != nullptr && fstat(STDERR_FILENO, &file) == 0 &&
                    stream == fmt::format("{}:{}", file.st_dev, file.st_ino);
  if (logs_to_journal && S_ISSOCK(file.st_mode)) {
    journal_socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  }
  SetLogStyle(level, format);
}

void SetLogStyle(const std::string& level, const std::string& format) {
  least_logged_severity =
      static_cast<Severity>(std::ranges::find(kLevelNames, level) - kLevelNames.begin());
  logs_json = format == "json";
}

void LogWithFields(Severity severity, std::string_view message, const LogFields& fields) {
  if (!IsLogged(severity)) {
    return;
  }
  const std::string_view level = kLevelNames.at(static_cast<size_t>(severity));
  const int priority = kPriorities.at(static_cast<size_t>(severity));
  const bool is_json = logs_json;
  // Lines hold clients' names and Triton's words, which must not forge or erase other lines.
  std::string line = is_json ? JsonLine(level, message, fields) : Printable(message);
  if (journal_socket >= 0 && !fields.empty() && SendToJournal(priority, line, fields)) {
    return;
  }
  if (logs_to_journal) {
    line = fmt::format("<{}>{}", priority, line);
  } else if (!is_json) {
    line = fmt::format("{} {}: {}", LocalTimeNow(), level, line);
  }
  line += '\n';
  std::fputs(line.c_str(), stderr);
}

}  // namespace tensorlease::daemon
