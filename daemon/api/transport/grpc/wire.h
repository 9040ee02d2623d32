// gRPC's encoding in HTTP/2: compression, and the headers that have a special format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// `encoding` is the call's grpc-encoding. It blocks for a time proportional to the result's size.
Result<std::string> Decompress(std::string_view encoding, std::string_view bytes,
                               uint64_t most_bytes);

// Nothing unless it is a valid grpc-timeout.
std::optional<uint64_t> ParseTimeoutMicros(std::string_view header);

// The code that the .proto gives for the reason.
int GrpcCodeOf(v1::Reason reason);

Headers TrailersFor(const GrpcStatus& status);
Headers TrailersFor(const Error& error);

// Returns the value to forward through gRPC's library, or nothing for an illegal or reserved
// header.
std::optional<std::string> ValueToSendOn(std::string_view name, std::string_view value);

}  // namespace tensorlease::daemon
