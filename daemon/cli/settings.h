// Where settings come from. The first wins: a flag, the file, TENSORLEASE_SOCKET, the default.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "base/result.h"
#include "base/text.h"
#include "config/config.h"

namespace tensorlease::daemon {

// What a flag sets a key of the file to.
struct Override {
  std::string key;
  std::string text;
};

struct SettingFlags {
  // Empty if there is none.
  std::string file;
  // By flag, such as "--socket".
  std::map<std::string, Override> overrides;
};

Result<Config> EffectiveConfig(const SettingFlags& flags);

// Whether the file is a pipe or the like, which would read as empty the second time.
bool ReadsOnlyOnce(const SettingFlags& flags);

// The socket that a command talks to, given its --socket, which may be empty.
Result<std::string> FindSocket(const std::string& flag);

// How the package's units name things.
struct PackagedInstance {
  std::string name = "tensorlease";

  // The instance whose `place`, File or Socket, is this path.
  static std::optional<PackagedInstance> At(const std::filesystem::path& path,
                                            std::string (PackagedInstance::*place)() const);

  bool operator==(const PackagedInstance&) const = default;

  std::string File() const { return "/etc/tensorlease/" + name + ".yaml"; }
  std::string Socket() const { return "/run/tensorlease/" + name + ".sock"; }
  std::string Unit() const { return name == "tensorlease" ? name : "tensorlease@" + name; }
};

// Starts the error, if there is one, with the flag, variable or file that it is about.
template <typename T>
Result<T> Blame(std::string_view source, Result<T> result) {
  if (!result) {
    result.error().set_message(fmt::format("{}: {}", Printable(source), result.error().message()));
  }
  return result;
}

}  // namespace tensorlease::daemon
