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
  // The sequence belongs to the user, so that its processes can take turns, and only a last step
  // or End ends it. Needs an id.
  bool shared = false;
  // Whether the first step starts the sequence. False continues a shared one that is open.
  bool start = true;
};

// Requests to a stateful model, which run in the order in which they are made, however many are in
// request. InferOptions::sequence_end marks the last. Failing that, a sequence that is not shared
// is ended when its handle goes, or by the daemon when the process dies.
//
// After a step that did not run, later ones throw kSequenceStepMissed. Only a step that threw
// straight to its caller, while no other thread was making one, may be made again.
class Sequence : public internal::Handle<internal::SequenceState> {
 public:
  using Handle::Handle;

  Result Infer(const Tensors& inputs, const InferOptions& options = {}) const;
  Result Infer(const Io& io, const InferOptions& options = {}) const;
  Future InferAsync(const Tensors& inputs, const InferOptions& options = {}) const;
  Future InferAsync(const Io& io, const InferOptions& options = {}) const;

  // Ends it after the steps already made, with one request of zeros from the daemon. `timeout`
  // bounds only the wait. It does not wait behind a step that timed out or was cancelled.
  void End(Duration timeout = kForever) const;
};

}  // namespace tensorlease
