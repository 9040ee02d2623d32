#include "cli/settings.h"

#include <sys/stat.h>
#include <unistd.h>

#include "cli/terminal.h"
#include "config/config_file.h"
#include "config/keys.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

// Every client library has the same rule, which protocol.md states.
std::string DefaultSocket() {
  const uid_t uid = geteuid();
  if (uid == 0 || access("/run/tensorlease", F_OK) == 0) {
    return kDefaultSocket;
  }
  for (const std::string& folder :
       {Variable("XDG_RUNTIME_DIR"), fmt::format("/run/user/{}", uid), Variable("HOME")}) {
    if (struct stat file = {}; stat(folder.c_str(), &file) == 0 && file.st_uid == uid) {
      return folder + "/.tensorlease/tensorlease.sock";
    }
  }
  return kDefaultSocket;
}

}  // namespace

Result<Config> EffectiveConfig(const SettingFlags& flags) {
  // No flag or file can set an empty socket, so one that stays empty was not given.
  const Config defaults = {.socket = ""};
  ASSIGN_OR_RETURN(config, flags.file.empty() ? defaults : LoadConfig(flags.file, defaults));
  for (const auto& [flag, given] : flags.overrides) {
    RETURN_IF_ERROR(Blame(flag, SetValue(config, given.key, given.text)));
  }
  if (config.socket.empty()) {
    ASSIGN_OR_RETURN(socket, FindSocket(""));
    config.socket = socket;
  }
  return config;
}

bool ReadsOnlyOnce(const SettingFlags& flags) {
  std::error_code absent;
  return flags.file == "-" || std::filesystem::is_other(flags.file, absent);
}

Result<std::string> FindSocket(const std::string& flag) {
  if (!flag.empty()) {
    return Blame("--socket", ParseSocketPath(flag));
  }
  if (const std::string variable = Variable("TENSORLEASE_SOCKET"); !variable.empty()) {
    return Blame("TENSORLEASE_SOCKET", ParseSocketPath(variable));
  }
  return Blame("set TENSORLEASE_SOCKET, since the default is unfit",
               ParseSocketPath(DefaultSocket()));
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

}  // namespace tensorlease::daemon
