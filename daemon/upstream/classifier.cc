#include "upstream/classifier.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <grpcpp/support/status_code_enum.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "base/region_name.h"
#include "base/text.h"
#include "broker/model.h"

namespace tensorlease::daemon {
namespace {

using Kind = UpstreamFault::Kind;

constexpr std::string_view kRestricted = "This protocol is restricted";

// The openings of error texts that mean that the request was refused before it ran.
constexpr auto kRefusals = std::to_array<std::pair<std::string_view, v1::Reason>>({
    {"Request for unknown model", v1::REASON_MODEL_UNAVAILABLE},
    {"requested model", v1::REASON_MODEL_UNAVAILABLE},
    {"Unable to find shared memory region", v1::REASON_REGISTRATION_FAILED},
    {"Exceeds maximum queue size", v1::REASON_OVERLOADED},
    {"Request timeout expired", v1::REASON_OVERLOADED},
    {"timeout of the corresponding sequence", v1::REASON_OVERLOADED},
    {"invalid value for '", v1::REASON_UPSTREAM_REJECTED},
    {"invalid value type for '", v1::REASON_UPSTREAM_REJECTED},
    {"parameter keys starting with", v1::REASON_UPSTREAM_REJECTED},
    {"string correlation ID cannot be longer", v1::REASON_UPSTREAM_REJECTED},
    {"failed to get model version from", v1::REASON_UPSTREAM_REJECTED},
    // These reach Triton only if the model was reloaded a moment ago.
    {"unexpected inference input", v1::REASON_TENSOR_UNKNOWN},
    {"unexpected inference output", v1::REASON_TENSOR_UNKNOWN},
    {"unexpected shape for input", v1::REASON_TENSOR_MISMATCH},
    {"inference input '", v1::REASON_TENSOR_MISMATCH},
    {"inference request batch-size", v1::REASON_TENSOR_MISMATCH},
    {"input byte size mismatch", v1::REASON_TENSOR_MISMATCH},
    {"ModelInfer RPC doesn't support models with decoupled", v1::REASON_MODEL_DECOUPLED},
    {"HTTP end point doesn't support models with decoupled", v1::REASON_MODEL_DECOUPLED},
    // Triton sends these with the code UNAVAILABLE, although it is reachable.
    {kRestricted, v1::REASON_UPSTREAM_REJECTED},
    {"explicit model load / unload is not allowed", v1::REASON_UPSTREAM_REJECTED},
    {"Server not ready", v1::REASON_UPSTREAM_UNAVAILABLE},
    {"Server exiting", v1::REASON_UPSTREAM_UNAVAILABLE},
    {"Server is stopping", v1::REASON_UPSTREAM_UNAVAILABLE},
    {"GRPC server is shutting down", v1::REASON_UPSTREAM_UNAVAILABLE},
    // From our own gRPC library.
    {"failed to connect to all addresses", v1::REASON_UPSTREAM_UNAVAILABLE},
    {"DNS resolution failed", v1::REASON_UPSTREAM_UNAVAILABLE},
});

bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// Checks the text, because gRPC's connection state can lag, and a proxy stays connected.
bool MentionsLostConnection(std::string_view text) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"socket", "connect", "recvmsg", "sendmsg", "broken pipe", "transport", "endpoint",
       "keepalive", "ping", "goaway", "os error", "secure ", "cancelling all calls", "shutdown",
       "no healthy upstream", "reset", "http2"});
  const std::string lower = absl::AsciiStrToLower(std::string(text));
  return text.empty() ||
         std::ranges::any_of(kWords, [&](std::string_view word) { return Contains(lower, word); });
}

// What lies between two markers, or nothing.
std::string Between(std::string_view text, std::string_view before, std::string_view after) {
  const size_t start = text.find(before);
  if (start == std::string_view::npos) {
    return {};
  }
  text.remove_prefix(start + before.size());
  const size_t end = text.find(after);
  return end == std::string_view::npos ? "" : std::string(text.substr(0, end));
}

// Only the opening counts: a model's own error may quote another model's refusal.
std::optional<v1::Reason> MatchOpening(std::string_view text) {
  for (const auto& [opening, reason] : kRefusals) {
    if (text.starts_with(opening)) {
      return reason;
    }
  }
  if (text.starts_with("inference request for sequence") && Contains(text, "the START flag")) {
    return v1::REASON_SEQUENCE_LOST;
  }
  if (text.starts_with("expected ") && Contains(text, " but got ") && Contains(text, " inputs ")) {
    return v1::REASON_TENSOR_MISMATCH;
  }
  return std::nullopt;
}

std::optional<v1::Reason> FindRefusal(const UpstreamFault& fault) {
  std::string_view text = fault.text;
  std::optional<v1::Reason> reason = MatchOpening(text);
  // The words may follow "[request id: ID] ", where the id itself may hold "] ".
  while (!reason && fault.text.starts_with("[request id: ") && Contains(text, "] ")) {
    text.remove_prefix(text.find("] ") + 2);
    reason = MatchOpening(text);
  }
  // Triton never refuses with an internal error, so that text came from a model. Once Triton has
  // accepted a request, only a full or expired queue can refuse it.
  if (fault.kind == Kind::kFailed ||
      (fault.kind == Kind::kUncoded && reason != v1::REASON_OVERLOADED)) {
    return std::nullopt;
  }
  return reason;
}

// What a step said, if the text is an ensemble's reply. Ensembles may be nested.
std::optional<std::string_view> FindStepError(std::string_view text) {
  constexpr std::string_view kOpening = "in ensemble '";
  constexpr std::string_view kClosing = "', ";
  const bool follows_id = text.starts_with("[request id: ") && Contains(text, "] in ensemble '");
  if (!text.starts_with(kOpening) && !follows_id) {
    return std::nullopt;
  }
  const size_t end = text.find(kClosing, text.rfind(kOpening));
  return end == std::string_view::npos ? std::string_view() : text.substr(end + kClosing.size());
}

std::optional<Error> FindShortOutput(std::string_view text) {
  uint64_t room = 0;
  uint64_t needed = 0;
  if (!absl::SimpleAtoi(Between(text, "' (", " bytes) should be"), &room) ||
      !absl::SimpleAtoi(Between(text, "bytes) should be at least ", " bytes to hold"), &needed)) {
    return std::nullopt;
  }
  const std::string output = Between(text, "with the request for output '", "' (");
  return OutputTooSmall(ValidUtf8(output), needed, room).value();
}

std::string Explain(v1::Reason reason, std::string_view text) {
  switch (reason) {
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return fmt::format("Triton is unavailable: {}", text);
    case v1::REASON_MODEL_FAILED:
      return fmt::format("the model failed: {}", text);
    case v1::REASON_SEQUENCE_LOST:
      return "Triton has forgotten the sequence: it was idle for longer than the model's "
             "max_sequence_idle_microseconds, or the model or Triton restarted. Start a new one";
    default:
      return fmt::format("Triton refused: {}", WithHeaderAdvice(text));
  }
}

Error Make(v1::Reason reason, v1::Outcome outcome, const UpstreamFault& fault) {
  // An error may reach a log, or the status that any user can read.
  const std::string text = WithoutSecrets(fault.text);
  Error error = MakeError(reason, Explain(reason, text));
  error.set_upstream_message(ValidUtf8(text));
  error.set_outcome(outcome);
  error.set_settled(outcome == v1::OUTCOME_NOT_RUN || fault.kind != Kind::kBroken);
  return error;
}

}  // namespace

UpstreamFault UpstreamFault::FromGrpc(int code, std::string text, bool is_connected) {
  // Only the opening counts: Triton quotes the names and keys that clients choose.
  if (text.starts_with("Received RST_STREAM") || text.starts_with("Stream removed") ||
      text.starts_with("GOAWAY received")) {
    return {Kind::kBroken, std::move(text)};
  }
  // The codes here are those that Triton uses, and gRPC itself seldom does.
  switch (code) {
    case grpc::UNKNOWN:
    case grpc::INVALID_ARGUMENT:
    case grpc::ALREADY_EXISTS:
    case grpc::UNIMPLEMENTED:
    case grpc::NOT_FOUND:
      return {Kind::kRefused, std::move(text)};
    case grpc::INTERNAL:
      return {Kind::kFailed, std::move(text)};
    default:
      const bool answered =
          code == grpc::UNAVAILABLE && is_connected && !MentionsLostConnection(text);
      return {answered ? Kind::kUnavailable : Kind::kBroken, std::move(text)};
  }
}

UpstreamFault UpstreamFault::FromHttp(unsigned status, std::string text) {
  if (status == 503) {
    return {Kind::kUnavailable, std::move(text)};
  }
  return {status == 500 ? Kind::kFailed : Kind::kRefused, std::move(text)};
}

bool IsRestricted(const Error& error) {
  return error.upstream_message().starts_with(kRestricted);
}

std::string WithHeaderAdvice(std::string_view text) {
  const char* advice =
      ". Add it, with its value, to upstream.headers in the daemon's configuration";
  return fmt::format("{}{}", text, text.starts_with(kRestricted) ? advice : "");
}

Error ClassifyInference(const UpstreamFault& fault) {
  if (const std::optional<v1::Reason> reason = FindRefusal(fault)) {
    return Make(*reason, v1::OUTCOME_NOT_RUN, fault);
  }
  if (const std::optional<std::string_view> step = FindStepError(fault.text)) {
    // Triton has answered, whatever the step's code. The other steps may have run.
    const UpstreamFault answered = {.kind = Kind::kUnavailable, .text = fault.text};
    const Kind kind = fault.kind == Kind::kUncoded ? Kind::kRefused : fault.kind;
    const auto reason = FindRefusal({.kind = kind, .text = std::string(*step)});
    if (reason == v1::REASON_OVERLOADED || reason == v1::REASON_SEQUENCE_LOST ||
        reason == v1::REASON_UPSTREAM_UNAVAILABLE) {
      return Make(*reason, v1::OUTCOME_UNKNOWN, answered);
    }
    if (fault.kind == Kind::kBroken) {
      return Make(v1::REASON_MODEL_FAILED, v1::OUTCOME_RAN, answered);
    }
  }
  if (fault.kind == Kind::kBroken) {
    return Make(v1::REASON_UPSTREAM_UNAVAILABLE, v1::OUTCOME_UNKNOWN, fault);
  }
  if (const std::optional<Error> short_output = FindShortOutput(fault.text)) {
    Error error = Make(v1::REASON_OUTPUT_TOO_SMALL, v1::OUTCOME_RAN, fault);
    error.MergeFrom(*short_output);
    return error;
  }
  // A model can use these codes too, so with an unknown text we cannot tell whether it ran.
  return fault.kind != Kind::kRefused
             ? Make(v1::REASON_MODEL_FAILED, v1::OUTCOME_RAN, fault)
             : Make(v1::REASON_UPSTREAM_REJECTED, v1::OUTCOME_UNKNOWN, fault);
}

Error ClassifyControl(const UpstreamFault& fault) {
  const Kind kind = fault.kind == Kind::kUnavailable ? Kind::kBroken : fault.kind;
  Error error = ClassifyInference(
      {.kind = kind == Kind::kFailed ? Kind::kRefused : kind, .text = fault.text});
  error.clear_outcome();
  error.clear_settled();
  return error;
}

}  // namespace tensorlease::daemon
