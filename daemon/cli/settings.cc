#include "cli/settings.h"

#include <cstdlib>
#include <filesystem>
#include <limits>

#include "base/text.h"
#include "config/address.h"
#include "config/config_file.h"
#include "config/keys.h"
#include "config/quantity.h"

namespace tensorlease::daemon {
namespace {

constexpr const char* kSocketVariable = "TENSORLEASE_SOCKET";

Result<std::string> SocketFrom(std::string_view source, std::string_view text) {
  auto path = ParseSocketPath(text);
  return path ? path : Blame(source, path.error());
}

}  // namespace

Result<Config> EffectiveConfig(const SettingFlags& flags) {
  // No flag or file can set an empty socket, so one that stays empty was not given.
  Result<Config> config = Config{.socket = ""};
  if (flags.file) {
    config = LoadConfig(*flags.file, *config);
    RETURN_IF_ERROR(config);
  }
  for (const Override& entry : kOverrides) {
    const auto given = flags.overrides.find(entry.flag);
    if (given == flags.overrides.end() || !given->second) {
      continue;
    }
    if (const Result<> set = SetValue(*config, entry.key, given->second.value_or("")); !set) {
      return Blame(entry.flag, set.error());
    }
  }
  if (config->socket.empty()) {
    auto socket = FindSocket(std::nullopt);
    RETURN_IF_ERROR(socket);
    config->socket = *socket;
  }
  return config;
}

bool ReadsOnlyOnce(const SettingFlags& flags) {
  std::error_code absent;
  return flags.file && (*flags.file == "-" || std::filesystem::is_other(*flags.file, absent));
}

Result<std::string> FindSocket(const std::optional<std::string>& flag) {
  if (flag) {
    return SocketFrom("--socket", *flag);
  }
  const char* variable = std::getenv(kSocketVariable);
  if (variable != nullptr && *variable != '\0') {
    return SocketFrom(kSocketVariable, variable);
  }
  return kDefaultSocket;
}

Result<Duration> ParseWait(std::string_view text) {
  Result<Duration> wait = ParseDuration(text);
  if (wait == Duration::zero()) {
    wait =
        Fail(v1::REASON_INVALID_REQUEST, "{} is no time at all. Give one like 2s.", Quoted(text));
  }
  return wait;
}

Result<uint64_t> ParsePid(std::string_view text) {
  return ParseWholeNumber(text, 0, std::numeric_limits<uint32_t>::max());
}

Failure Blame(std::string_view source, Error error) {
  error.set_message(fmt::format("{}: {}", Printable(source), error.message()));
  return Failure(std::move(error));
}

}  // namespace tensorlease::daemon
