#include "upstream/http/discovery.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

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

}  // namespace

std::string UsualHttpAddress(const std::string& grpc_address) {
  if (grpc_address.starts_with("unix:") || !grpc_address.ends_with(":8001")) {
    return {};
  }
  return grpc_address.substr(0, grpc_address.rfind(':')) + ":8000";
}

std::optional<uint32_t> ListeningUser(const Endpoint& endpoint) {
  static const uint32_t unnamed_user = OverflowUid();
  const std::optional<uint32_t> user = IsLoopback(endpoint) ? UserOfPort(endpoint) : std::nullopt;
  return user == unnamed_user ? std::nullopt : user;
}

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

Result<std::vector<Endpoint>> FindHttpEndpoints(const std::string& grpc_address,
                                                const std::string& http_address) {
  // A name may have several addresses, and gRPC does not say which of them it is using.
  std::set<uint32_t> users;
  const std::vector<Endpoint> of_grpc = Resolve(grpc_address).value_or(std::vector<Endpoint>());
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
  for (Endpoint& endpoint : Resolve(http_address).value_or(std::vector<Endpoint>())) {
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

}  // namespace tensorlease::daemon
