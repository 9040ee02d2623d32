#include "messages.h"

#include <system_error>

#include "tensorlease/handle.h"

namespace tensorlease::internal {

Error Refusal(Reason reason, const std::string& message, std::string_view tensor) {
  const bool retryable = reason == Reason::kTimeout || reason == Reason::kDaemonUnavailable ||
                         reason == Reason::kOutOfMemory;
  return Error(message, {.reason = reason, .retryable = retryable, .tensor = std::string(tensor)});
}

Error WithOutcome(const Error& error, Outcome outcome) {
  return Error(error.what(), {.reason = error.reason(),
                              .outcome = outcome,
                              .retryable = error.retryable(),
                              .upstream_message = error.upstream_message(),
                              .tensor = error.tensor(),
                              .needed_byte_size = error.needed_byte_size()});
}

std::string Quoted(std::string_view name) {
  std::string quoted = "'";
  quoted += name;
  return quoted + "'";
}

std::string Describe(DataType datatype, const Shape& shape) {
  std::string dimensions;
  for (const std::int64_t dimension : shape) {
    dimensions += dimensions.empty() ? "" : ", ";
    dimensions += std::to_string(dimension);
  }
  return ToString(datatype) + " [" + dimensions + "]";
}

std::string ErrnoText(int error) {
  return std::generic_category().message(error);
}

void ThrowEmptyHandle() {
  throw Refusal(Reason::kInvalidRequest,
                "this tensorlease object is empty: it was default-constructed or moved from");
}

}  // namespace tensorlease::internal
