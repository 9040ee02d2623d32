// A region's standing with the upstream:
//
//   absent -> registering -> ready -> fencing -> absent -> ...
//
// Each registration has a new name, taken only once the last is gone upstream, since a late request
// finds its region by name. The name cannot be guessed. A region that was adopted starts out
// fencing, under whatever name the last daemon gave it. The region decides when to take each step.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "broker/upstream.h"

namespace tensorlease::daemon {

// Gives a number that no one else can know.
using SecretSource = std::function<uint64_t()>;

class Registration {
 public:
  enum class State : uint8_t { kAbsent, kRegistering, kReady, kFencing };

  // Its names are `stem`, a dot and a secret.
  Registration(Scheduler& scheduler, Upstream& upstream, std::string stem, v1::MemoryKind kind)
      : scheduler_(scheduler), upstream_(upstream), stem_(std::move(stem)), kind_(kind) {}

  bool Is(State state) const { return state_ == state; }
  const char* StateName() const;
  // Empty if there is none, or if it is inherited and not yet found.
  const std::string& Name() const { return name_; }

  // Why the upstream refused the last attempt. What made it may have been put right since.
  const std::optional<Error>& Refusal() const { return refusal_; }
  void ForgetRefusal() { refusal_.reset(); }

  // `then` runs when the upstream has answered, and must keep this object alive.
  void Register(const RegionAddress& address, uint64_t secret, Task then);
  // Does nothing unless it is fencing, and is not already waiting for the upstream.
  void TryFence(Task then);

  // `fenced` runs once nothing that was sent under this name can touch the region.
  void StartFence(const std::string& name, Task fenced);
  // The name is gone upstream, or no longer matters.
  void Drop();

  void Inherit();
  // In place of fencing it, goes on under the name that was found.
  void TakeOver();
  bool IsInherited() const { return inherited_; }
  void FindInherited(const RegionList& listed);

 private:
  Scheduler& scheduler_;
  Upstream& upstream_;
  std::string stem_;
  v1::MemoryKind kind_;

  State state_ = State::kAbsent;
  std::string name_;
  bool inherited_ = false;
  bool unregistering_ = false;
  std::optional<Error> refusal_;
  std::vector<Task> awaiting_fence_;
};

}  // namespace tensorlease::daemon
