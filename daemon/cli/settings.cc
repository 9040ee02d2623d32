#include "cli/settings.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "base/text.h"
#include "config/address.h"
#include "config/config_file.h"
#include "config/keys.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

std::string VariableOrEmpty(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Every client library has the same rule, which protocol.md states.
std::string DefaultSocket() {
  const uid_t uid = geteuid();
  if (uid == 0 || access("/run/tensorlease", F_OK) == 0) {
    return kDefaultSocket;
  }
  for (const std::string& folder : {VariableOrEmpty("XDG_RUNTIME_DIR"),
                                    fmt::format("/run/user/{}", uid), VariableOrEmpty("HOME")}) {
    if (struct stat file = {}; stat(folder.c_str(), &file) == 0 && file.st_uid == uid) {
      return folder + "/.tensorlease/tensorlease.sock";
    }
  }
  return kDefaultSocket;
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
    if (given == flags.overrides.end()) {
      continue;
    }
    if (const Result<> set = SetValue(*config, entry.key, given->second); !set) {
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
  const std::string variable = VariableOrEmpty("TENSORLEASE_SOCKET");
  if (!flag && variable.empty()) {
    auto usual = ParseSocketPath(DefaultSocket());
    return usual ? usual
                 : Blame("set TENSORLEASE_SOCKET, since the default is unfit", usual.error());
  }
  auto path = ParseSocketPath(flag ? *flag : variable);
  return path ? path : Blame(flag ? "--socket" : "TENSORLEASE_SOCKET", path.error());
}

std::optional<PackagedInstance> PackagedInstance::At(const std::filesystem::path& path,
                                                     std::string (PackagedInstance::*place)()
                                                         const) {
  PackagedInstance instance = {.name = path.stem()};
  std::error_code error;
  // By its folder alone, since the file may be absent, or a link to elsewhere.
  const auto resolved = [&error](const std::filesystem::path& file) {
    const std::filesystem::path folder = std::filesystem::absolute(file, error).parent_path();
    return std::filesystem::weakly_canonical(folder, error) / file.filename();
  };
  if (ParseInstance(instance.name) && resolved(path) == resolved((instance.*place)())) {
    return instance;
  }
  return std::nullopt;
}

Failure Blame(std::string_view source, Error error) {
  error.set_message(fmt::format("{}: {}", Printable(source), error.message()));
  return Failure(std::move(error));
}

}  // namespace tensorlease::daemon
