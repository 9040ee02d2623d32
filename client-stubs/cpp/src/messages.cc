#include "messages.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <system_error>

#include "tensorlease/handle.h"

namespace tensorlease::internal {
namespace {

// The bytes of the UTF-8 character that the text starts with, or 0 if there is none.
std::size_t CharacterSize(std::string_view text) {
  constexpr std::array<std::uint32_t, 5> kLeastCodeBySize{0, 0, 0x80, 0x800, 0x10000};
  const auto first = static_cast<std::uint8_t>(text.front());
  const auto size = static_cast<std::size_t>(std::countl_one(first));
  if (size < 2 || size > std::min<std::size_t>(text.size(), 4)) {
    return size == 0 ? 1 : 0;
  }
  std::uint32_t code = first & (0xFFU >> size);
  for (const char next : text.substr(1, size - 1)) {
    const auto bits = static_cast<std::uint8_t>(next);
    if (std::countl_one(bits) != 1) {
      return 0;
    }
    code = (code << 6U) | (bits & 0x3FU);
  }
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= kLeastCodeBySize.at(size) && code <= 0x10FFFF && !is_surrogate ? size : 0;
}

}  // namespace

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

std::string AsUtf8(std::string text) {
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t size = CharacterSize(std::string_view(text).substr(at));
    if (size == 0) {
      text[at] = '?';
    }
    at += size;
  }
  return text;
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
