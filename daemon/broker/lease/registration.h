// The state of a region's registration with the upstream:
//
//   absent -> registering -> ready -> fencing -> absent -> ...
//
// A late request finds its region by name, so each registration gets a new, unguessable name, and
// only after the upstream has dropped the last one. An adopted region starts out fencing, under the
// name that the last daemon gave it. The Region decides when to take each step.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "broker/upstream.h"

namespace tensorlease::daemon {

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

  // Why the upstream refused the last attempt. The cause may have been fixed since.
  const std::optional<Error>& Refusal() const { return refusal_; }
  void ForgetRefusal() { refusal_.reset(); }

  // `then` runs when the upstream has answered, and must keep this object alive.
  void Register(const RegionAddress& address, uint64_t secret, Task then);
  // Tries to unregister. Does nothing if the state is not fencing, or an attempt is in flight.
  void TryFence(Task then);

  // `fenced` runs once nothing that was sent under this name can touch the region.
  void StartFence(const std::string& name, Task fenced);
  // The name is gone upstream, or no longer matters.
  void Drop();

  void Inherit();
  // Keeps using the inherited name instead of fencing it.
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
