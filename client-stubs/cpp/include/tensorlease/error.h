#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace tensorlease {

// Why a call failed. tensorlease.proto explains each; a newer daemon may send others.
enum class Reason : std::int32_t {
  kUnspecified = 0,
  kInvalidRequest = 1,
  kLimitExceeded = 2,
  kMethodUnknown = 3,
  kPermissionDenied = 4,
  kTimeout = 5,
  kCancelled = 6,
  kShuttingDown = 7,
  kDaemonUnavailable = 8,
  kInternal = 9,

  kSessionUnknown = 10,
  kLeaseUnknown = 11,
  kLeaseLost = 12,
  kSliceOutOfRange = 13,
  kSliceBusy = 14,
  kOutOfMemory = 15,
  kMemoryUnavailable = 16,
  kRegistrationFailed = 17,
  kRequestBarred = 18,
  kQuotaExceeded = 19,

  kModelUnavailable = 20,
  kModelChanged = 21,
  kModelDecoupled = 22,
  kModelFailed = 23,
  kTensorUnknown = 24,
  kTensorMismatch = 25,
  kOutputTooSmall = 26,

  kUpstreamUnavailable = 30,
  kUpstreamRejected = 31,
  kOverloaded = 32,

  kSequenceNotStarted = 40,
  kSequenceInUse = 41,
  kSequenceLost = 42,
  kSequenceStepMissed = 43,

  kRevoked = 50,
};

// The name that the .proto and the other clients use, such as "LEASE_LOST".
std::string ToString(Reason reason);

// Whether the model ran.
enum class Outcome : std::uint8_t {
  kNotRun,
  kRan,
  kUnknown,  // It may have run, or may yet.
};

// Every failure of this library. what() gives the cause and the fix.
class Error : public std::runtime_error {
 public:
  struct Details {
    Reason reason = Reason::kUnspecified;
    Outcome outcome = Outcome::kNotRun;
    bool retryable = false;
    std::string upstream_message{};
    std::string tensor{};
    std::uint64_t needed_byte_size = 0;
  };

  Error(const std::string& message, Details details)
      : std::runtime_error(message), details_(std::move(details)) {}

  Reason reason() const { return details_.reason; }
  Outcome outcome() const { return details_.outcome; }
  // Whether a retry may succeed. A retry is safe if the outcome is kNotRun.
  bool retryable() const { return details_.retryable; }
  // Triton's message, if the error came from Triton.
  const std::string& upstream_message() const { return details_.upstream_message; }
  // The tensor at fault, if there is one.
  const std::string& tensor() const { return details_.tensor; }
  // For kOutputTooSmall, the bytes that the output needs.
  std::uint64_t needed_byte_size() const { return details_.needed_byte_size; }

 private:
  Details details_;
};

}  // namespace tensorlease
