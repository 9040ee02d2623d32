// Diagnoses why Triton refuses the daemon, and suggests the fix, since the errors of Triton and
// gRPC seldom do. `status`, `doctor` and clients' errors all show these texts.
#pragma once

#include <string>
#include <string_view>

#include "broker/memory.h"
#include "config/config.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// Whether the connection was accepted but the handshake failed. gRPC gives the same error for a TLS
// port and an HTTP/1 port, so use SpeaksHttp to tell them apart.
bool IsFailedHandshake(const std::string& text);
// Probes the address for HTTP/1. It may block for seconds.
bool SpeaksHttp(const std::string& address);

// Why Triton cannot be reached, given how a call to it failed.
std::string DiagnoseOutage(const std::string& text, const UpstreamConfig& config, bool speaks_http);

// Ends the diagnosis of a Triton that can share no memory with the daemon.
inline constexpr std::string_view kCopyAdvice =
    ". Or set upstream.copy_fallback, to send tensors inline";

// Why Triton refused to register `address` as `name`. It may ask Triton before it calls `done`.
void DiagnoseRefusal(GrpcClient& client, const std::string& text, const std::string& name,
                     const RegionAddress& address, Function<void(std::string)> done);

// Tries the calls that inference needs, on a model that does not exist. Gives the refusal of the
// first that wants a header, or "".
void FindMissingHeader(GrpcClient& client, Function<void(std::string)> done);

}  // namespace tensorlease::daemon
