#include "service/systemd.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// Empty unless it is a Unix stream socket that listens on a file.
std::string ListeningPath(const Fd& socket) {
  sockaddr_un address = {};
  socklen_t size = sizeof address;
  if (sd_is_socket_unix(socket.Get(), SOCK_STREAM, 1, nullptr, 0) <= 0 ||
      getsockname(socket.Get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    return "";
  }
  return {address.sun_path, strnlen(address.sun_path, sizeof address.sun_path)};
}

// So that /var/run and /run are the same.
std::filesystem::path Resolved(const std::string& path) {
  std::error_code error;
  const auto resolved = std::filesystem::weakly_canonical(path, error);
  return error ? std::filesystem::path(path) : resolved;
}

std::string Describe(const v1::UpstreamStatus& upstream) {
  if (!upstream.problem().empty()) {
    return upstream.problem();
  }
  if (!upstream.readiness_problem().empty()) {
    return upstream.readiness_problem();
  }
  return upstream.ready() ? fmt::format("Triton at {} is ready", upstream.address())
                          : fmt::format("Waiting for Triton at {}", upstream.address());
}

}  // namespace

Result<ActivatedSockets> TakeActivatedSockets(std::span<const std::string> paths) {
  const int count = sd_listen_fds(1);
  if (count < 0) {
    return Fail(v1::REASON_INTERNAL, "cannot take the sockets that LISTEN_FDS announces: {}",
                ErrnoText(-count));
  }
  ActivatedSockets sockets;
  for (int index = 0; index < count; ++index) {
    Fd socket(SD_LISTEN_FDS_START + index);
    const std::string path = ListeningPath(socket);
    const auto match = std::ranges::find(paths, Resolved(path), Resolved);
    if (match == paths.end()) {
      return Fail(v1::REASON_INTERNAL,
                  "systemd passed {}, but the daemon's sockets are {}. Make the socket unit's "
                  "ListenStream= lines and the daemon's socket setting agree, with Accept=no",
                  path.empty() ? "something other than a listening socket file" : Printable(path),
                  fmt::join(paths, " and "));
    }
    sockets[*match] = std::move(socket);
  }
  return sockets;
}

std::string StatusLine(const v1::GetStatusResponse& status) {
  std::string line =
      fmt::format("{}; {}, {}", Describe(status.upstream()),
                  Count(status.session_count(), "session"), Count(status.lease_count(), "lease"));
  for (const v1::MemoryStatus& memory : status.memory()) {
    if (memory.name() == "host") {
      line +=
          fmt::format(", {} of {}", FormatBytes(memory.leased_bytes() + memory.draining_bytes()),
                      FormatBytes(memory.limit_bytes()));
    }
  }
  const auto in_trouble = std::ranges::count_if(status.models(), [](const v1::ModelStatus& model) {
    return model.traffic().failing() || model.traffic().stuck() > 0;
  });
  if (in_trouble > 0) {
    line += fmt::format("; {} failing or stuck", Count(in_trouble, "model"));
  }
  if (!status.warnings().empty()) {
    line += fmt::format("; {}: see tensorlease status", Count(status.warnings_size(), "warning"));
  }
  // systemd drops a message of over 4 KiB, and a line break would start another assignment.
  constexpr size_t kLongest = 1024;
  return Abridged(Printable(line), kLongest);
}

}  // namespace tensorlease::daemon
