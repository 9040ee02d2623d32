// How the package's units name things: the instance NAME reads /etc/tensorlease/NAME.yaml, and
// listens on /run/tensorlease/NAME.sock.
#pragma once

#include <optional>
#include <string>

namespace tensorlease::daemon {

struct PackagedInstance {
  std::string name = "tensorlease";

  static std::optional<PackagedInstance> OfFile(const std::string& path);
  static std::optional<PackagedInstance> OfSocket(const std::string& path);

  std::string File() const { return "/etc/tensorlease/" + name + ".yaml"; }
  std::string Socket() const { return "/run/tensorlease/" + name + ".sock"; }
  std::string Unit() const { return name == "tensorlease" ? name : "tensorlease@" + name; }
};

}  // namespace tensorlease::daemon
