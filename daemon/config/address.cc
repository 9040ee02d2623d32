#include "config/address.h"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>
#include <sys/un.h>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "config/quantity.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

constexpr std::string_view kUnix = "unix:";
constexpr size_t kNone = std::string_view::npos;
constexpr size_t kLongestUnixPath = sizeof(sockaddr_un::sun_path) - 1;
constexpr uint64_t kMetricsPort = 9464;

struct Protocol {
  std::vector<std::string> schemes;
  uint64_t default_port;
  // If set, the reason why this address cannot be a Unix socket.
  std::string_view only_tcp;
  // What to do about a scheme of TLS that is not among `schemes`.
  std::string_view instead_of_tls;
};

bool IsUnix(std::string_view text) {
  return text.starts_with(kUnix) || text.starts_with('/');
}

Result<std::string> ParseUnixPath(std::string_view text, size_t longest) {
  std::string_view path = text;
  if (path.starts_with(kUnix)) {
    path.remove_prefix(kUnix.size() + (path.starts_with("unix://") ? 2 : 0));
  }
  if (path.empty() || path.ends_with('/') || path.find('\0') != kNone ||
      path.find("://") != kNone) {
    return Mistake("{} is not the path of a Unix socket. Write one like /run/name/name.sock.",
                   Quoted(text));
  }
  if (path.size() > longest) {
    return Mistake("{} is {} bytes long, and this socket's path can have {}. Choose a shorter one.",
                   Quoted(path), path.size(), longest);
  }
  return std::string(path);
}

bool IsHost(std::string_view host) {
  if (host.starts_with('[') && host.ends_with(']')) {
    in6_addr address = {};
    const std::string digits(host.substr(1, host.size() - 2));
    return inet_pton(AF_INET6, digits.c_str(), &address) == 1;
  }
  return std::ranges::all_of(host, [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '.' || letter == '-' || letter == '_';
  });
}

// "9001", ":9001" or "localhost:9001".
bool NamesPort(std::string_view text) {
  const size_t colon = text.rfind(':');
  const std::string_view port = text.substr(colon + 1);
  return !port.empty() && std::ranges::all_of(port, absl::ascii_isdigit) &&
         IsHost(text.substr(0, colon));
}

// What is left of a URL without its scheme and the slashes around its host.
Result<std::string_view> Authority(std::string_view text, const Protocol& protocol) {
  std::string_view rest = text;
  if (const size_t end = rest.find("://"); end != kNone) {
    const std::string scheme = Lowercase(rest.substr(0, end));
    const bool is_known = std::ranges::count(protocol.schemes, scheme) > 0;
    if (!is_known && AsksForTls(text)) {
      return Mistake("{} asks for TLS, which this port does not have. {}", Quoted(text),
                     protocol.instead_of_tls);
    }
    if (!is_known) {
      return Mistake("{} cannot have the scheme {}. {}", Quoted(text), Quoted(scheme),
                     SuggestSpelling(scheme, protocol.schemes));
    }
    rest.remove_prefix(std::min(rest.find_first_not_of('/', end + 1), rest.size()));
  }
  return rest.substr(0, rest.find_last_not_of('/') + 1);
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
  auto authority = Authority(text, protocol);
  RETURN_IF_ERROR(authority);
  std::string_view host = *authority;
  Result<uint64_t> port = protocol.default_port;
  const size_t colon = host.rfind(':');
  const bool only_port = std::ranges::all_of(host, absl::ascii_isdigit);
  if (only_port || (colon != kNone && !host.ends_with(']'))) {
    port = ParseWholeNumber(only_port ? host : host.substr(colon + 1), 1, 65535);
    host = only_port ? "" : host.substr(0, colon);
  }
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
  if (NamesPort(text.substr(text.starts_with(kUnix) ? kUnix.size() : 0))) {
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
    return ParseUnixPath(text, kLongestUnixPath).map([](const auto& path) {
      return "unix:" + path;
    });
  }
  return ParseHostAndPort(
      text, {.schemes = {"grpc", "grpcs", "http", "https", "dns", "tcp"}, .default_port = 8001});
}

bool AsksForTls(std::string_view text) {
  const std::string address = Lowercase(text);
  return address.starts_with("grpcs://") || address.starts_with("https://");
}

Result<std::string> ParseHttpAddress(std::string_view text) {
  if (text.empty()) {
    return "";
  }
  return ParseHostAndPort(text, {.schemes = {"http", "tcp"},
                                 .default_port = 8000,
                                 .only_tcp = "Triton serves HTTP only on TCP",
                                 .instead_of_tls = "Leave it out, and all goes through gRPC."});
}

Result<std::string> ParseMetricsAddress(std::string_view text) {
  // Refuse these clearly, instead of treating them as host names that fail to resolve.
  if (const Result<bool> on = ParseBool(text); text.empty() || on) {
    return on.value_or(false) ? fmt::format("localhost:{}", kMetricsPort) : "";
  }
  if (text.ends_with("/metrics")) {
    text.remove_suffix(std::string_view("/metrics").size());
  }
  return ParseHostAndPort(text, {.schemes = {"http", "tcp"},
                                 .default_port = kMetricsPort,
                                 .only_tcp = "Prometheus scrapes only TCP",
                                 .instead_of_tls = "Put a proxy in front of it."});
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
