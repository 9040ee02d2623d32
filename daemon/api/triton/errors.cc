#include "api/triton/errors.h"

#include "api/triton/translation.h"

namespace tensorlease::daemon {
namespace {

GrpcStatus DaemonsOwn(const Error& error) {
  return {.code = GrpcCodeOf(error.reason()), .text = error.message()};
}

// Picks Triton's gRPC code for an error that came without one, over HTTP or on a stream.
int TritonsCodeFor(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_MODEL_UNAVAILABLE:
      return grpc::NOT_FOUND;
    case v1::REASON_MODEL_FAILED:
    case v1::REASON_OUTPUT_TOO_SMALL:
      return grpc::INTERNAL;
    case v1::REASON_OVERLOADED:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return grpc::UNAVAILABLE;
    case v1::REASON_MODEL_DECOUPLED:
      return grpc::UNIMPLEMENTED;
    default:
      return grpc::INVALID_ARGUMENT;
  }
}

GrpcStatus NotStarted(const Asked& asked) {
  const v1::Sequence& sequence = asked.sequence;
  return {.code = grpc::INVALID_ARGUMENT,
          .text = fmt::format(
              "inference request for sequence {} to model '{}' must specify the START flag on the "
              "first request of the sequence",
              sequence.has_text_id() ? sequence.text_id() : std::to_string(sequence.id()),
              asked.original.request.model_name())};
}

GrpcStatus TooSmall(const Error& error, const Asked& asked) {
  return {.code = grpc::INTERNAL,
          .text = fmt::format("shared memory size specified with the request for output '{}' ({} "
                              "bytes) should be at least {} bytes to hold the results",
                              error.tensor(), asked.rooms.at(error.tensor()),
                              error.needed_byte_size())};
}

// Replaces what stands in quotes, if it starts with `start`.
void ReplaceQuoted(std::string& text, const std::string& start, const std::string& replacement) {
  const size_t open = text.find("'" + start);
  const size_t close = text.rfind('\'');
  if (open != std::string::npos && close > open) {
    text.replace(open + 1, close - open - 1, replacement);
  }
}

GrpcStatus TritonsRefusal(std::string text, const saved::Alias& alias) {
  if (text.starts_with("Unable to open")) {
    ReplaceQuoted(text, "//", alias.key());
    return {.code = grpc::INTERNAL, .text = std::move(text)};
  }
  if (text.starts_with("Client shared memory is disabled")) {
    return {.code = grpc::UNIMPLEMENTED, .text = std::move(text)};
  }
  if (text.starts_with("This protocol is restricted")) {
    return {.code = grpc::UNAVAILABLE, .text = std::move(text)};
  }
  ReplaceQuoted(text, "tensorlease.", alias.name());
  return {.code = grpc::INVALID_ARGUMENT, .text = std::move(text)};
}

}  // namespace

GrpcStatus InferenceStatus(const Error& error, const Asked& asked, int tritons_code) {
  const v1::Reason reason = error.reason();
  if (reason == v1::REASON_SEQUENCE_NOT_STARTED ||
      (reason == v1::REASON_SEQUENCE_LOST && error.upstream_message().empty())) {
    return NotStarted(asked);
  }
  // Triton's text for these two would reveal the daemon's name for the region, so write our own.
  if (reason == v1::REASON_LEASE_LOST || reason == v1::REASON_REGISTRATION_FAILED) {
    return {.code = grpc::NOT_FOUND,
            .text = fmt::format("Unable to find shared memory region: '{}': {}",
                                asked.NameOfLostRegion(error), error.message())};
  }
  if (!error.upstream_message().empty()) {
    return {.code = tritons_code != 0 ? tritons_code : TritonsCodeFor(reason),
            .text = error.upstream_message()};
  }
  if (reason == v1::REASON_OUTPUT_TOO_SMALL && asked.rooms.contains(error.tensor())) {
    return TooSmall(error, asked);
  }
  return DaemonsOwn(error);
}

GrpcStatus RegistrationStatus(const Error& error, const saved::Alias& alias) {
  switch (error.reason()) {
    case v1::REASON_SLICE_BUSY:
      return {.code = grpc::ALREADY_EXISTS,
              .text = fmt::format("shared memory region '{}' already in manager", alias.name())};
    case v1::REASON_LEASE_UNKNOWN:
    case v1::REASON_LEASE_LOST:
      if (alias.key().find_first_not_of('/') == std::string::npos) {
        return {
            .code = grpc::INVALID_ARGUMENT,
            .text = fmt::format("cannot register shared memory region '{}' - invalid shm key '{}'",
                                alias.name(), alias.key())};
      }
      return {.code = grpc::INTERNAL,
              .text = fmt::format("Unable to open shared memory region: '{}'", alias.key())};
    case v1::REASON_SLICE_OUT_OF_RANGE:
      return {.code = grpc::INVALID_ARGUMENT,
              .text = fmt::format("failed to register shared memory region '{}': {}", alias.name(),
                                  error.needed_byte_size() == 0
                                      ? "unable to process address spaceInvalid argument"
                                      : "invalid args")};
    case v1::REASON_REGISTRATION_FAILED:
      return TritonsRefusal(error.upstream_message(), alias);
    default:
      return DaemonsOwn(error);
  }
}

relay::RelayResponse AsRelayed(const GrpcStatus& status) {
  relay::RelayResponse response;
  response.mutable_failure()->set_code(status.code);
  response.mutable_failure()->set_text(status.text);
  return response;
}

GrpcStatus UnparsableRequest() {
  return {.code = grpc::INTERNAL, .text = "Unable to parse request"};
}

}  // namespace tensorlease::daemon
