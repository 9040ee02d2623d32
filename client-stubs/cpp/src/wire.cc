#include "wire.h"

#include <string_view>
#include <utility>

#include "gpu.h"

namespace tensorlease {

// The enums are converted by value, so each must keep up with the .proto.
static_assert(static_cast<int>(Reason::kRevoked) == v1::Reason_MAX);
static_assert(static_cast<int>(DataType::kBf16) == v1::DataType_MAX);
static_assert(static_cast<int>(Memory::kAuto) == v1::MemoryKind_MAX);

std::string ToString(Reason reason) {
  constexpr std::string_view kPrefix = "REASON_";
  const auto number = static_cast<int>(reason);
  return v1::Reason_IsValid(number) ? v1::Reason_Name(number).substr(kPrefix.size())
                                    : std::to_string(number);
}

namespace internal {

Error FromWire(const v1::Error& error) {
  Outcome outcome = Outcome::kNotRun;
  if (error.outcome() == v1::OUTCOME_RAN) {
    outcome = Outcome::kRan;
  } else if (error.outcome() == v1::OUTCOME_UNKNOWN) {
    outcome = Outcome::kUnknown;
  }
  return Error(error.message(), {.reason = static_cast<Reason>(error.reason()),
                                 .outcome = outcome,
                                 .retryable = error.retryable(),
                                 .upstream_message = error.upstream_message(),
                                 .tensor = error.tensor(),
                                 .needed_byte_size = error.needed_byte_size()});
}

v1::Placement ToWire(const Placement& placement) {
  v1::Placement wire;
  wire.set_memory(static_cast<v1::MemoryKind>(placement.memory));
  if (placement.memory == Memory::kHost) {
    return wire;
  }
  if (const auto* uuid = std::get_if<std::string>(&placement.device)) {
    wire.set_device(*uuid);
    return wire;
  }
  try {
    wire.set_device(Gpu::ByOrdinal(std::get<int>(placement.device)).uuid());
  } catch (const Error&) {
    // With kAuto the daemon is asked all the same, so that its status can show the fallback.
    if (placement.memory == Memory::kCuda) {
      throw;
    }
  }
  return wire;
}

}  // namespace internal
}  // namespace tensorlease
