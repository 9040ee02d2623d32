// Converts errors to Triton's own codes and texts, which existing programs may match on. Errors
// that only the daemon gives, such as an exceeded quota, keep the daemon's text.
#pragma once

#include <string>

#include "api/transport/grpc/call.h"
#include "tensorlease/relay/relay.pb.h"
#include "tensorlease/saved/saved.pb.h"

namespace tensorlease::daemon {

struct Asked;

template <typename T = void>
using InTritonsTerms = tl::expected<T, GrpcStatus>;

inline tl::unexpected<GrpcStatus> Refuse(grpc::StatusCode code, std::string text) {
  return tl::unexpected(GrpcStatus{.code = code, .text = std::move(text)});
}

GrpcStatus InferenceStatus(const Error& error, const Asked& asked, int tritons_code = 0);
GrpcStatus RegistrationStatus(const Error& error, const saved::Alias& alias);

relay::RelayResponse AsRelayed(const GrpcStatus& status);
inline GrpcStatus StatusOf(const relay::Failure& failure) {
  return {.code = failure.code(), .text = failure.text()};
}

// What a connection may hold in this API: room for two of the largest requests that Triton takes.
inline constexpr uint64_t kMostRelayedBytes = uint64_t{4} << 30;

inline Result<> CheckRoom(const Call& call) {
  return call.From().CheckRoom(kMostRelayedBytes);
}

GrpcStatus UnparsableRequest();

}  // namespace tensorlease::daemon
