#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <sys/un.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr size_t kLongestUnixPath = sizeof(sockaddr_un::sun_path) - 1;

struct Protocol {
  std::vector<std::string> schemes = {"http", "tcp"};
  uint64_t default_port;
  // If set, the reason why this address cannot be a Unix socket.
  std::string_view only_tcp;
  // What to do about a scheme of TLS that is not among `schemes`.
  std::string_view instead_of_tls;
};

std::string_view WithoutPrefix(std::string_view text, std::string_view prefix) {
  return text.substr(text.starts_with(prefix) ? prefix.size() : 0);
}

bool IsUnix(std::string_view text) {
  return text.starts_with("unix:") || text.starts_with('/');
}

Result<std::string> ParseUnixPath(std::string_view text, size_t longest) {
  std::string path(WithoutPrefix(text, text.starts_with("unix://") ? "unix://" : "unix:"));
  if (path.empty() || path.ends_with('/') || path.find('\0') != kNone ||
      path.find("://") != kNone) {
    return Mistake("{} is not the path of a Unix socket. Write one like /run/name/name.sock.",
                   Quoted(text));
  }
  if (path.size() > longest) {
    return Mistake("{} is {} bytes long, and this socket's path can have {}. Choose a shorter one.",
                   Quoted(path), path.size(), longest);
  }
  return path;
}

bool IsHost(std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) {
    in6_addr address = {};
    return inet_pton(AF_INET6, std::string(host, 1, host.size() - 2).c_str(), &address) == 1;
  }
  return IsWord(host, ".-_");
}

// The host and the port of "triton:9001", "[::1]" or "9001".
std::pair<std::string_view, std::optional<std::string_view>> SplitPort(std::string_view text) {
  if (std::ranges::all_of(text, absl::ascii_isdigit)) {
    return {"", text};
  }
  const size_t colon = text.rfind(':');
  if (colon == kNone || text.ends_with(']')) {
    return {text, std::nullopt};
  }
  return {text.substr(0, colon), text.substr(colon + 1)};
}

Result<std::string> ParseHostAndPort(std::string_view text, const Protocol& protocol) {
  // Check for credentials first, since the other errors quote the text.
  if (text.find('@') != kNone) {
    return Mistake(
        "an address cannot hold a user or a password. Credentials for Triton go in "
        "upstream.headers.");
  }
  if (IsUnix(text)) {
    return Mistake("{} is a Unix socket, but {}. Write one like localhost:{}.", Quoted(text),
                   protocol.only_tcp, protocol.default_port);
  }
  std::string_view rest = text;
  if (const size_t end = text.find("://"); end != kNone) {
    const std::string scheme = Lowercase(text.substr(0, end));
    const bool is_known = std::ranges::count(protocol.schemes, scheme) > 0;
    if (!is_known && AsksForTls(text)) {
      return Mistake("{} asks for TLS, which this port does not have. {}", Quoted(text),
                     protocol.instead_of_tls);
    }
    if (!is_known) {
      return Mistake("{} cannot have the scheme {}. {}", Quoted(text), Quoted(scheme),
                     SuggestSpelling(scheme, protocol.schemes));
    }
    rest.remove_prefix(std::min(text.find_first_not_of('/', end + 1), text.size()));
  }
  const auto [host, digits] = SplitPort(rest.substr(0, rest.find_last_not_of('/') + 1));
  const auto port = digits ? ParseWholeNumber(*digits, 1, 65535) : protocol.default_port;
  if (!port || !IsHost(host)) {
    return Mistake(
        "{0} is not an address. Write a host and a port up to 65535, like localhost:{1} "
        "or [::1]:{1}.",
        Quoted(text), protocol.default_port);
  }
  return fmt::format("{}:{}", host.empty() ? "localhost" : host, *port);
}

}  // namespace

Result<std::string> ParseSocketPath(std::string_view text) {
  const auto [host, port] = SplitPort(WithoutPrefix(text, "unix:"));
  if (port && !port->empty() && std::ranges::all_of(*port, absl::ascii_isdigit) && IsHost(host)) {
    return Mistake(
        "{} is a TCP address, but the daemon listens only on a Unix socket. Write a path "
        "like /tmp/tensorlease.sock. Triton's address goes to --upstream.",
        Quoted(text));
  }
  // The lane's socket lies beside it, and must fit as well.
  return ParseUnixPath(text, kLongestUnixPath - std::string_view(".lane").size());
}

Result<std::string> ParseGrpcAddress(std::string_view text) {
  if (IsUnix(text)) {
    ASSIGN_OR_RETURN(path, ParseUnixPath(text, kLongestUnixPath));
    return "unix:" + path;
  }
  return ParseHostAndPort(
      text, {.schemes = {"grpc", "grpcs", "http", "https", "dns", "tcp"}, .default_port = 8001});
}

bool AsksForTls(std::string_view text) {
  const std::string address = Lowercase(text);
  return address.starts_with("grpcs://") || address.starts_with("https://");
}

Result<std::string> ParseHttpAddress(std::string_view text) {
  const Protocol http = {.default_port = 8000,
                         .only_tcp = "Triton serves HTTP only on TCP",
                         .instead_of_tls = "Leave it out, and all goes through gRPC."};
  return text.empty() ? "" : ParseHostAndPort(text, http);
}

Result<std::string> ParseMetricsAddress(std::string_view text) {
  const Protocol metrics = {.default_port = 9464,
                            .only_tcp = "Prometheus scrapes only TCP",
                            .instead_of_tls = "Put a proxy in front of it."};
  // Words such as "off" would otherwise be host names that fail to resolve.
  if (const Result<bool> on = ParseBool(text); text.empty() || on) {
    return on.value_or(false) ? ParseHostAndPort("localhost", metrics) : "";
  }
  if (text.ends_with("/metrics")) {
    text.remove_suffix(std::string_view("/metrics").size());
  }
  return ParseHostAndPort(text, metrics);
}

Result<std::string> ParseServerName(std::string_view text) {
  if (!IsHost(text)) {
    return Mistake(
        "{} is not a host's name. Write one like triton.internal, with no scheme or port.",
        Quoted(text));
  }
  return std::string(text);
}

}  // namespace tensorlease::daemon
