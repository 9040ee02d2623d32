#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <variant>

#include "tensorlease/handle.h"
#include "tensorlease/lease.h"
#include "tensorlease/request.h"

namespace tensorlease {

// Takes any type of integer. A negative one becomes 0, which is refused as an id.
struct SequenceNumber {
  SequenceNumber(std::integral auto number)
      : value(number > 0 ? static_cast<std::uint64_t>(number) : 0) {}

  std::uint64_t value;
};

struct SequenceOptions {
  // The id that the model sees: 1 to 2^64-1, or text. Default: the daemon picks one.
  std::variant<std::monostate, SequenceNumber, std::string> id{};
  // Makes the sequence belong to the user, so that the user's processes can take turns. Only a last
  // step or End then ends it. Needs an id.
  bool shared = false;
  // Whether the first step starts the sequence. False continues a shared one that is open.
  bool start = true;
};

// Requests to a stateful model. They run in the order of the calls, even if many are in flight.
// InferOptions::sequence_end marks the last. Without that, a sequence that is not shared is ended
// when its handle is destroyed, or when the process dies.
//
// If a step does not run, later ones throw kSequenceStepMissed. You may retry a step only if the
// call itself threw with kNotRun, and no other thread was sending a step meanwhile.
class Sequence : public internal::Handle<internal::SequenceState> {
 public:
  using Handle::Handle;

  Result Infer(const Tensors& inputs, const InferOptions& options = {}) const;
  Result Infer(const Io& io, const InferOptions& options = {}) const;
  Future InferAsync(const Tensors& inputs, const InferOptions& options = {}) const;
  Future InferAsync(const Io& io, const InferOptions& options = {}) const;

  // Ends the sequence: after the steps already sent, the daemon sends one of zeros. `timeout`
  // limits only the wait. End does not wait for a step that timed out or was cancelled.
  void End(Duration timeout = kForever) const;
};

}  // namespace tensorlease
