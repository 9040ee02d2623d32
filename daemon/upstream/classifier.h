// Converts errors from Triton or its connection into an Error, in the same way for every route.
//
// Triton's codes say little, especially over HTTP, so known error texts take precedence.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// A failed call, in the terms that gRPC and HTTP have in common.
struct UpstreamFault {
  enum class Kind : uint8_t {
    // Triton answered, so the request has settled.
    kRefused,
    kFailed,
    kUnavailable,
    // It came on a stream, where errors have no code, after Triton had accepted the request.
    kUncoded,
    // The call broke or was cancelled, or that cannot be ruled out.
    kBroken,
  };

  // gRPC itself says "unavailable" only when the connection is lost.
  static UpstreamFault FromGrpc(int code, std::string text, bool is_connected = false);
  static UpstreamFault FromHttp(unsigned status, std::string text);

  Kind kind;
  std::string text;
};

// Whether Triton wants a header for this group of calls.
bool IsRestricted(const Error& error);

bool IsOutage(const auto& result) {
  return !result && result.error().reason() == v1::REASON_UPSTREAM_UNAVAILABLE;
}

// Triton's words, followed by the fix if they ask for a header.
std::string WithHeaderAdvice(std::string_view text);

Error ClassifyInference(const UpstreamFault& fault);

// Classifies any call other than inference. The error has no outcome, and blames no model.
Error ClassifyControl(const UpstreamFault& fault);

}  // namespace tensorlease::daemon
