#include "upstream/endpoint.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <set>

#include "base/fd.h"

namespace tensorlease::daemon {
namespace {

inet_diag_sockid SocketIdOf(const Endpoint& endpoint) {
  inet_diag_sockid id = {};
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (endpoint.address.ss_family == AF_INET) {
    const auto& address = reinterpret_cast<const sockaddr_in&>(endpoint.address);
    id.idiag_sport = address.sin_port;
    id.idiag_src[0] = address.sin_addr.s_addr;
  } else {
    const auto& address = reinterpret_cast<const sockaddr_in6&>(endpoint.address);
    id.idiag_sport = address.sin6_port;
    std::memcpy(id.idiag_src, &address.sin6_addr, sizeof address.sin6_addr);
  }
  return id;
}

bool IsLoopback(const Endpoint& endpoint) {
  const inet_diag_sockid id = SocketIdOf(endpoint);
  return endpoint.address.ss_family == AF_INET
             ? ntohl(id.idiag_src[0]) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
             : std::memcmp(id.idiag_src, &in6addr_loopback, sizeof(in6_addr)) == 0;
}

// The kernel gives this one number for every user that our user namespace cannot name.
uint32_t OverflowUid() {
  uint32_t uid = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> uid ? uid : 65534;
}

// The user whose socket would get a connection to this endpoint, if the endpoint is this host's.
std::optional<uint32_t> UserOfPort(const Endpoint& endpoint) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question = {};
  question.header.nlmsg_len = sizeof question;
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  question.body.sdiag_family = endpoint.address.ss_family;
  question.body.sdiag_protocol = IPPROTO_TCP;
  question.body.id = SocketIdOf(endpoint);
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer = {};
  // The kernel has answered by the time that send returns.
  const Fd kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (!kernel || send(kernel.Get(), &question, sizeof question, 0) < 0 ||
      recv(kernel.Get(), &answer, sizeof answer, 0) != static_cast<ssize_t>(sizeof answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || answer.body.idiag_state != TCP_LISTEN) {
    return std::nullopt;
  }
  return answer.body.idiag_uid;
}

bool AnswersHttp(const Endpoint& endpoint) {
  constexpr std::string_view kRequest = "GET /v2/health/live HTTP/1.0\r\n\r\n";
  constexpr std::string_view kOpening = "HTTP/1.";
  constexpr timeval kWait = {.tv_sec = 1};
  const Fd peer(socket(endpoint.address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  setsockopt(peer.Get(), SOL_SOCKET, SO_SNDTIMEO, &kWait, sizeof kWait);
  setsockopt(peer.Get(), SOL_SOCKET, SO_RCVTIMEO, &kWait, sizeof kWait);
  const auto* address = reinterpret_cast<const sockaddr*>(&endpoint.address);
  std::string reply(kOpening.size(), '\0');
  return connect(peer.Get(), address, endpoint.length) == 0 &&
         send(peer.Get(), kRequest.data(), kRequest.size(), MSG_NOSIGNAL) > 0 &&
         recv(peer.Get(), reply.data(), reply.size(), MSG_WAITALL) > 0 && reply == kOpening;
}

std::vector<Endpoint> EndpointsOf(const std::string& address) {
  return Resolve(address).value_or(std::vector<Endpoint>());
}

}  // namespace

Result<std::vector<Endpoint>> Resolve(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), address.substr(colon + 1).c_str(), &hints, &found);
  if (error != 0) {
    return Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "{}", gai_strerror(error));
  }
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back(Endpoint{.length = entry->ai_addrlen});
    std::memcpy(&endpoint.address, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return endpoints;
}

std::optional<uint32_t> OwnerOfAddress(const std::string& address) {
  constexpr std::string_view kUnix = "unix:";
  if (address.starts_with(kUnix)) {
    struct stat file = {};
    const bool found = stat(address.substr(kUnix.size()).c_str(), &file) == 0;
    return found ? std::optional(file.st_uid) : std::nullopt;
  }
  for (const Endpoint& endpoint : EndpointsOf(address)) {
    if (const std::optional<uint32_t> user = UserOfPort(endpoint)) {
      return user;
    }
  }
  return std::nullopt;
}

std::optional<uint32_t> ListeningUser(const Endpoint& endpoint) {
  static const uint32_t unnamed_user = OverflowUid();
  const std::optional<uint32_t> user = IsLoopback(endpoint) ? UserOfPort(endpoint) : std::nullopt;
  return user == unnamed_user ? std::nullopt : user;
}

Result<std::vector<Endpoint>> FindHttpEndpoints(const std::string& grpc_address,
                                                const std::string& http_address) {
  // A name may have several addresses, and gRPC does not say which of them it is using.
  std::set<uint32_t> users;
  const std::vector<Endpoint> of_grpc = EndpointsOf(grpc_address);
  for (const Endpoint& endpoint : of_grpc) {
    if (const std::optional<uint32_t> user = ListeningUser(endpoint)) {
      users.insert(*user);
    }
  }
  if (users.size() != 1 || !std::ranges::all_of(of_grpc, IsLoopback)) {
    return Fail(v1::REASON_UPSTREAM_UNAVAILABLE,
                "the kernel names no single local user who listens on {}", grpc_address);
  }
  std::vector<Endpoint> found;
  for (Endpoint& endpoint : EndpointsOf(http_address)) {
    endpoint.listener = ListeningUser(endpoint);
    if (endpoint.listener == *users.begin()) {
      found.push_back(endpoint);
    }
  }
  if (found.empty()) {
    return Fail(v1::REASON_UPSTREAM_UNAVAILABLE, "Triton's user, uid {}, does not listen there",
                *users.begin());
  }
  return found;
}

bool SpeaksHttp(const std::string& address) {
  return !address.starts_with("unix:") && std::ranges::any_of(EndpointsOf(address), AnswersHttp);
}

}  // namespace tensorlease::daemon
