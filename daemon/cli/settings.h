// Where settings come from. The first wins: a flag, the file, TENSORLEASE_SOCKET, the default.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// A flag that overrides a key of the file.
struct Override {
  const char* flag;
  const char* placeholder;
  const char* key;
  const char* help;
};

inline constexpr auto kOverrides = std::to_array<Override>({
    {"--socket", "PATH", "socket",
     "The daemon's socket. Default: the file's, else\n"
     "$TENSORLEASE_SOCKET, else /run/tensorlease/tensorlease.sock,\n"
     "or one of your own if you are not root and that folder is absent"},
    {"--upstream", "ADDRESS", "upstream.address", "Triton's gRPC port. Default: localhost:8001"},
    {"--upstream-http", "ADDRESS", "upstream.http_address",
     "Triton's HTTP port. Default: 8000, if it is on local port 8001"},
    {"--upstream-user", "USER", "upstream.user",
     "The user that Triton runs as, if neither root nor this one"},
    {"--instance", "NAME", "instance",
     "Names the files in /dev/shm. Default: from the socket's path"},
    {"--log-level", "LEVEL", "log_level", "debug, info, warning or error. Default: info"},
});

struct SettingFlags {
  std::optional<std::string> file;
  // By `Override::flag`.
  std::map<std::string, std::string> overrides;
};

Result<Config> EffectiveConfig(const SettingFlags& flags);

// Whether the file is a pipe or the like, which would read as empty the second time.
bool ReadsOnlyOnce(const SettingFlags& flags);

// The socket that a command talks to, given its --socket.
Result<std::string> FindSocket(const std::optional<std::string>& flag);

// How the package's units name things.
struct PackagedInstance {
  std::string name = "tensorlease";

  // The instance whose `place`, File or Socket, is this path.
  static std::optional<PackagedInstance> At(const std::filesystem::path& path,
                                            std::string (PackagedInstance::*place)() const);

  std::string File() const { return "/etc/tensorlease/" + name + ".yaml"; }
  std::string Socket() const { return "/run/tensorlease/" + name + ".sock"; }
  std::string Unit() const { return name == "tensorlease" ? name : "tensorlease@" + name; }
};

// Starts the message with the flag, variable or file that it is about.
Failure Blame(std::string_view source, Error error);

}  // namespace tensorlease::daemon
