#include "api/transport/listener.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/log.h"

namespace tensorlease::daemon {
namespace {

Fd NewSocket() {
  return Fd(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

const sockaddr* AsGeneric(const sockaddr_un& address) {
  return reinterpret_cast<const sockaddr*>(&address);
}

Result<> RemoveStaleSocket(const std::string& path, const sockaddr_un& address) {
  struct stat file = {};
  if (lstat(path.c_str(), &file) != 0) {
    return {};
  }
  if (!S_ISSOCK(file.st_mode)) {
    return Fail(v1::REASON_INTERNAL, "cannot listen on {}: it exists, and is not a socket", path);
  }
  if (connect(NewSocket().Get(), AsGeneric(address), sizeof address) == 0 || errno == EAGAIN) {
    return Fail(v1::REASON_INTERNAL, "cannot listen on {}: another program is listening there",
                path);
  }
  unlink(path.c_str());
  return {};
}

Failure CannotListen(const std::string& path) {
  return Fail(v1::REASON_INTERNAL, "cannot listen on {}: {}", path, ErrnoText(errno));
}

}  // namespace

Result<LockFile> ClaimSocket(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  std::error_code error;
  if (!folder.empty() && !std::filesystem::create_directories(folder, error) && error) {
    return Fail(v1::REASON_INTERNAL,
                "cannot make the socket's folder {}: {}. Choose another with --socket",
                folder.string(), error.message());
  }
  return LockFile::Take(path + ".lock",
                        fmt::format("another daemon is already running on {}", path));
}

Result<ListeningSocket> ListeningSocket::Bind(const std::string& path,
                                              std::optional<uint32_t> group) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return Fail(v1::REASON_INTERNAL, "cannot listen on {}: a socket's path has at most {} bytes",
                path, sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  RETURN_IF_ERROR(RemoveStaleSocket(path, address));

  ListeningSocket bound(path, NewSocket());
  const Fd& socket = bound.descriptor_;
  if (!socket || bind(socket.Get(), AsGeneric(address), sizeof address) != 0) {
    return CannotListen(path);
  }
  bound.file_ = Fd(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  bound.group_ = group;
  // No one can connect before listen, so the group and the mode are right in time.
  constexpr auto kSameOwner = static_cast<uid_t>(-1);
  if (group && lchown(path.c_str(), kSameOwner, *group) != 0) {
    return Fail(
        v1::REASON_INTERNAL,
        "cannot give {} to group {}: {}. The daemon's user must be a member of socket_group", path,
        *group, ErrnoText(errno));
  }
  if (!bound.file_ || chmod(path.c_str(), 0660) != 0 || listen(socket.Get(), SOMAXCONN) != 0) {
    return CannotListen(path);
  }
  return bound;
}

ListeningSocket::~ListeningSocket() {
  if (PathLeadsTo(path_, file_)) {
    unlink(path_.c_str());
  }
}

Listener::Listener(Loop& loop, ListeningSocket socket, Function<void(Fd)> accepted)
    : loop_(loop), socket_(std::move(socket)), accepted_(std::move(accepted)) {
  WatchSocket();
  CheckSocketLater();
}

void Listener::WatchSocket() {
  watch_ = loop_.WatchDescriptor(socket_.descriptor_.Get(), [this](Watch::Events) { Accept(); });
}

void Listener::CheckSocketLater() {
  next_check_ = loop_.After(std::chrono::seconds(1), [this] {
    CheckSocketLater();
    struct stat file = {};
    if (!socket_.file_ || lstat(socket_.path_.c_str(), &file) == 0) {
      return;
    }
    if (Result<ListeningSocket> replacement =
            ListeningSocket::Bind(socket_.path_, socket_.group_)) {
      Log(Severity::kWarning, "{} was deleted, and has been made anew", socket_.path_);
      watch_.reset();
      socket_ = std::move(*replacement);
      WatchSocket();
    }
  });
}

void Listener::Accept() {
  Fd connection(accept4(socket_.descriptor_.Get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (connection) {
    accepted_(std::move(connection));
  } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    Log(Severity::kWarning, "cannot accept connections to {}: {}", socket_.path_, ErrnoText(errno));
    // Pause accepting, or the socket would stay readable and the loop would spin.
    watch_->Await({});
    pause_ =
        loop_.After(std::chrono::milliseconds(100), [this] { watch_->Await({.readable = true}); });
  }
}

}  // namespace tensorlease::daemon
