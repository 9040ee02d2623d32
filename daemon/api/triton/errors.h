// Errors in Triton's own codes and words, which existing programs may look for. What only the
// daemon can refuse, such as a quota, keeps the daemon's.
#pragma once

#include <string>
#include <string_view>

#include "api/transport/duplex_call.h"
#include "tensorlease/saved/saved.pb.h"

namespace tensorlease::daemon {

struct Asked;

template <typename T = void>
using InTritonsTerms = tl::expected<T, GrpcStatus>;

inline tl::unexpected<GrpcStatus> Refuse(GrpcStatus::Code code, std::string text) {
  return tl::unexpected(GrpcStatus{.code = code, .text = std::move(text)});
}

GrpcStatus InferenceStatus(const Error& error, const Asked& asked, int tritons_code = 0);
GrpcStatus RegistrationStatus(const Error& error, const saved::Alias& alias);

// Fails if the daemon holds too much for the call's connection.
Result<> CheckRoom(const Call& call);

GrpcStatus UnparsableRequest();

// Fails the call, and returns false, if the bytes are no such message.
bool ParseOrFail(DuplexCall& call, std::string_view bytes, Message& into);

}  // namespace tensorlease::daemon
