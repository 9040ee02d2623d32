// Not part of the API: what the library's classes have in common.
#pragma once

#include <memory>
#include <utility>

namespace tensorlease::internal {

class IoState;
struct ModelState;
class RawLeaseState;
struct RequestHandle;
struct RingState;
class SequenceState;
class SessionKeeper;
struct TensorState;

[[noreturn]] void ThrowEmptyHandle();

// Copies of a handle share one State, which is destroyed with the last copy. A handle that was
// default-constructed or moved from is empty, and using it throws.
template <typename State>
class Handle {
 public:
  Handle() = default;
  explicit Handle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  explicit operator bool() const { return state_ != nullptr; }

  friend const std::shared_ptr<State>& StateOf(const Handle& handle) {
    if (!handle) {
      ThrowEmptyHandle();
    }
    return handle.state_;
  }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace tensorlease::internal
