// Triton's table of shared-memory regions. The calls are those of Upstream, which explains them.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "broker/quota/account.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

class Triton;

// When a call cannot reach Triton, the monitor learns of it before the caller does.
class Registry {
 public:
  explicit Registry(Triton& triton) : triton_(triton) {}

  void Register(const std::string& name, const RegionAddress& address, Done<> done);
  void Unregister(const std::string& name, v1::MemoryKind kind, Done<> done);
  void ConfirmFence(TimePoint sent, Task confirmed);
  // Asks for the host's regions, and then for those on GPUs.
  void List(Done<RegionList> done, v1::MemoryKind kind = v1::MEMORY_KIND_HOST,
            RegionList found = {});

  // Whether Triton has the region. An error is UPSTREAM_UNAVAILABLE, or a refusal to say.
  void Has(const std::string& name, v1::MemoryKind kind, std::optional<Duration> deadline,
           Done<bool> done);

  // A fence that is pausing has no call open, yet is not over.
  bool Idle() const { return fences_.Used() == 0 && next_confirmation_ == nullptr; }

 private:
  struct Fence;

  void RegisterOverHttp(const std::string& name, const RegionAddress& address, Done<> done);
  void RegisterOverGrpc(const std::string& name, const RegionAddress& address, Done<> done);
  void QueueFence(std::shared_ptr<Fence> fence);
  void SendDueFences();
  void OnFenceChecked(const std::shared_ptr<Fence>& fence, const Result<bool>& present);
  void ConfirmFences();
  Failure Noted(Error error);

  Triton& triton_;
  int registering_over_http_ = 0;
  Account fences_;
  std::deque<std::shared_ptr<Fence>> due_fences_;
  int sent_fences_ = 0;
  std::vector<std::pair<TimePoint, Task>> unconfirmed_;
  // Set for as long as any fence awaits confirmation.
  Timer next_confirmation_;
};

}  // namespace tensorlease::daemon
