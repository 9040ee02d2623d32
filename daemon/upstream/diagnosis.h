// Diagnoses why Triton refuses the daemon, and suggests the fix, since the errors of Triton and
// gRPC seldom do. `status`, `doctor` and clients' errors all show these texts.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "broker/memory.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// Ends the diagnosis of a Triton that can share no memory with the daemon.
inline constexpr std::string_view kCopyAdvice =
    ". Or set upstream.copy_fallback, to send tensors inline";

// What a server says of itself.
struct ServerFacts {
  std::string version;
  // The major and minor numbers of `version`.
  std::pair<int, int> release;
  // The warning for a Triton that is too old.
  std::string too_old;
  // What it calls itself, if it cannot even describe models as Triton does.
  std::string other_name;
  // An error if it lacks an extension that leases need.
  Result<> extensions;
};
ServerFacts DescribeServer(const inference::ServerMetadataResponse& metadata,
                           const std::string& address);

// Whether the connection was accepted but the handshake failed. gRPC gives the same error for a TLS
// port and an HTTP/1 port, so use SpeaksHttp to tell them apart.
bool IsFailedHandshake(const std::string& text);

// Why Triton cannot be reached, given how a call to it failed.
std::string DiagnoseOutage(const std::string& text, bool uses_tls, bool speaks_http);

// Fails `done` with why Triton refused to register `address` as `name`. It may ask Triton first.
void DiagnoseRefusal(GrpcClient& client, const Error& refusal, const std::string& name,
                     const RegionAddress& address, Done<> done);

// Names the model that keeps Triton from being ready.
std::string DiagnoseNotReady(const inference::RepositoryIndexResponse& index);

// Tries the calls that inference needs, on a model that does not exist. Gives the refusal of the
// first that wants a header, or "". It skips the first `tried` calls.
void FindMissingHeader(GrpcClient& client, Function<void(std::string)> done, size_t tried = 0);

}  // namespace tensorlease::daemon
