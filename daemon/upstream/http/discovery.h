// Finds Triton's HTTP port when none is configured. Any user can listen on a free local port, and
// requests carry secrets: the daemon's headers and its regions' names. So the port is a candidate
// only if the kernel says that the user who listens on Triton's gRPC port listens on it too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "upstream/http/client.h"

namespace tensorlease::daemon {

// The same host with Triton's usual HTTP port. Empty unless the address has its usual gRPC port.
std::string UsualHttpAddress(const std::string& grpc_address);

// The user whose socket would get a connection to this endpoint, if the endpoint is this host's.
std::optional<uint32_t> UserOfPort(const Endpoint& endpoint);
// The same where that is proof: on a loopback address, and for a user whom the kernel can name.
std::optional<uint32_t> ListeningUser(const Endpoint& endpoint);

// The endpoints of `http_address` on which Triton's user listens, each with that user as its
// `listener`. It sends nothing to either port. Blocks.
Result<std::vector<Endpoint>> FindHttpEndpoints(const std::string& grpc_address,
                                                const std::string& http_address);

}  // namespace tensorlease::daemon
