#include "api/native/headers.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "broker/api_limits.h"
#include "config/credentials.h"

namespace tensorlease::daemon {

Result<> CheckHeaders(const v1::InferRequest& request, const UpstreamConfig& upstream) {
  if (request.headers().empty()) {
    return {};
  }
  // Triton's gRPC port accepts 8 KiB of headers, and counts this many extra bytes for each.
  constexpr size_t kOverhead = 32;
  size_t bytes = 0;
  for (const auto& [name, value] : request.headers()) {
    bytes += name.size() + value.size() + kOverhead;
  }
  if (bytes > kMaxHeaderBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "the headers take {} bytes; the limit is {}", bytes,
                kMaxHeaderBytes);
  }
  std::set<std::string> seen;
  for (const auto& [name, value] : AllHeaders(request)) {
    const auto refuse = [&name = name](const std::string& cause) {
      return Fail(v1::REASON_INVALID_REQUEST, "header {} cannot be sent: {}", Quoted(name), cause);
    };
    if (!ParseHeaderName(name)) {
      return refuse(
          "a name has only letters, digits, '-', '_' and '.', and is none that HTTP or gRPC use "
          "themselves");
    }
    if (upstream.headers.contains(name) || name == "triton_grpc_error") {
      return refuse("it is the daemon's own");
    }
    if (!std::ranges::all_of(value, absl::ascii_isprint)) {
      return refuse("its value must be one line of printable ASCII");
    }
    if (!seen.insert(name).second) {
      return refuse("it is given twice");
    }
  }
  return {};
}

Headers CallersHeaders(const v1::InferRequest& request) {
  Headers headers;
  for (const auto& [name, value] : request.headers()) {
    // HTTP strips the spaces around a value, so strip them for gRPC too.
    headers.emplace_back(absl::AsciiStrToLower(name), absl::StripAsciiWhitespace(value));
  }
  std::ranges::sort(headers);
  return headers;
}

Headers AllHeaders(const v1::InferRequest& request) {
  Headers headers = CallersHeaders(request);
  if (!request.traceparent().empty()) {
    headers.emplace_back("traceparent", request.traceparent());
  }
  if (!request.tracestate().empty()) {
    headers.emplace_back("tracestate", request.tracestate());
  }
  return headers;
}

}  // namespace tensorlease::daemon
