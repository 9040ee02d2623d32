// TCP addresses, and who listens at them. The functions that take an address as text block.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

struct Endpoint {
  sockaddr_storage address{};
  socklen_t length = 0;
  // If set, nothing is sent on a new connection unless this user still listens there.
  std::optional<uint32_t> listener;
};

// The endpoints of "host:port".
Result<std::vector<Endpoint>> Resolve(const std::string& address);

// The user who listens at an address of this host, which may also be "unix:PATH".
std::optional<uint32_t> OwnerOfAddress(const std::string& address);
// The same where that is proof: on a loopback address, and for a user whom the kernel can name.
std::optional<uint32_t> ListeningUser(const Endpoint& endpoint);

// Finds Triton's HTTP port when none is configured, and sends nothing to either port. Any user can
// listen on a free local port, and requests carry secrets: the daemon's headers and its regions'
// names. So an endpoint counts only if its `listener` is the user who listens on the gRPC port.
Result<std::vector<Endpoint>> FindHttpEndpoints(const std::string& grpc_address,
                                                const std::string& http_address);

// Probes the address for HTTP/1, which may take seconds.
bool SpeaksHttp(const std::string& address);

}  // namespace tensorlease::daemon
