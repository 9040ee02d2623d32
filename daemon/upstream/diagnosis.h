// The cause and the fix for a Triton that is set up to refuse the daemon. Its own words, and
// gRPC's, seldom name either. `status`, `doctor` and a client's error all show these texts.
#pragma once

#include <string>
#include <string_view>

#include "broker/memory.h"
#include "config/config.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// Whether a call failed on a connection that was accepted, and then came to nothing. gRPC says the
// same of a port that wants TLS and of one that speaks HTTP/1, so only asking tells them apart.
bool IsFailedHandshake(const std::string& text);
// Asks. Blocks for up to seconds.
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
