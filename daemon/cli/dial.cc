#include <grp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/text.h"
#include "cli/connection.h"
#include "cli/settings.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

constexpr v1::Reason kUnavailable = v1::REASON_DAEMON_UNAVAILABLE;

// Explains whether the socket itself or a folder above it denies this user access.
std::string ExplainNoPermission(const std::string& socket_path) {
  std::filesystem::path obstacle = std::filesystem::absolute(socket_path);
  struct stat file = {};
  while (stat(obstacle.c_str(), &file) != 0 && obstacle.has_relative_path()) {
    obstacle = obstacle.parent_path();
  }
  const mode_t needed = S_ISDIR(file.st_mode) ? S_IXGRP : S_IWGRP;
  if ((file.st_mode & needed) == 0) {
    return fmt::format("{} has mode {:04o}, and is open only to its owner {}.",
                       Quoted(obstacle.string()), file.st_mode & ALLPERMS,
                       Quoted(UserName(file.st_uid)));
  }
  if (file.st_gid == 0) {
    return fmt::format(
        "{} is open only to root's group: use sudo, or set the daemon's socket_group.",
        Quoted(obstacle.string()));
  }
  const group* entry = getgrgid(file.st_gid);
  const std::string name = entry != nullptr ? entry->gr_name : std::to_string(file.st_gid);
  return fmt::format("Join the group {}: `sudo usermod -aG {} {}`, then log in again.",
                     Quoted(name), name, UserName(geteuid()));
}

std::string StartCommand(const std::string& socket_path) {
  if (socket_path.ends_with("/.tensorlease/tensorlease.sock")) {
    return "systemctl --user start tensorlease";
  }
  const auto instance = PackagedInstance::At(socket_path, &PackagedInstance::Socket);
  return "sudo systemctl start " + instance.value_or(PackagedInstance()).Unit();
}

Failure CannotConnect(const std::string& path, int error) {
  switch (error) {
    case ENOENT:
    case ECONNREFUSED:
      return Fail(kUnavailable,
                  "the daemon is not running: {} {}. Start it with `{}` or `tensorlease serve`, or "
                  "name its socket with --socket or "
                  "TENSORLEASE_SOCKET.",
                  error == ENOENT ? "there is no socket at" : "nothing listens on", Quoted(path),
                  StartCommand(path));
    case EACCES:
    case EPERM: {
      Failure failure = Fail(kUnavailable, "no permission to connect to {} as user {}. {}",
                             Quoted(path), Quoted(UserName(geteuid())), ExplainNoPermission(path));
      failure.value().set_retryable(false);
      return failure;
    }
    case EAGAIN:
      return Fail(kUnavailable,
                  "the daemon at {} accepts no connections: it is stopped or overloaded.",
                  Quoted(path));
    default:
      return Fail(kUnavailable, "cannot connect to {}: {}", Quoted(path), ErrnoText(error));
  }
}

}  // namespace

Result<Fd> Dial(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  Fd fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd || connect(fd.Get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    return CannotConnect(path, errno);
  }
  return fd;
}

}  // namespace tensorlease::daemon
