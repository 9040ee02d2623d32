// One region of shared memory. It has two small state machines:
//
//   tenure        allocating -> leased -> draining -> gone                 region.cc
//   registration  absent -> registering -> ready -> fencing -> absent ...  registration.cc
//
// Events only record facts, and Reconcile then takes the next step. So the first registration, a
// restart of the upstream or the daemon, a broken call and teardown all use the same code.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "broker/arithmetic.h"
#include "broker/context.h"

namespace tensorlease::daemon {

class Pin;
struct Regions;

using Granted = Done<std::shared_ptr<Region>>;

enum class Access : uint8_t { kRead, kWrite };

class Region : public std::enable_shared_from_this<Region> {
 public:
  // `backing` is null unless the memory is borrowed or adopted.
  Region(Regions& regions, LeaseId id, std::string file_name, LeaseTerms terms, Charges charges,
         std::unique_ptr<Backing> backing);

  // Allocates, unless the memory is borrowed, and registers. While the upstream is down, or if its
  // terms allow it, the lease is granted unregistered.
  void Open(Granted granted);
  // In place of Open, for memory that the last daemon left.
  void Adopt();

  // The client has let go. The memory goes once no request can touch it.
  void Release();
  // The same after a delay. A later call replaces an earlier one.
  void ReleaseAfter(Duration delay);
  // The client has exited, or is presumed to have, so do not wait for its Release.
  void TakeBack();
  // The session has ended. GPU memory must not be freed while a client has it open, so a granted
  // GPU lease drains but is kept until Release.
  void Evict();
  // Tells the client that the lease is lost, and takes it out of service.
  void Lose(const std::string& cause);
  // Calls Lose and Evict.
  void Revoke(const std::string& cause);
  void WhenGone(Task gone) { awaiting_gone_.push_back(std::move(gone)); }

  // Locks a slice against conflicting requests, and keeps the memory from being freed. In borrowed
  // memory requests may overlap, as Triton's API allows.
  Result<Pin> Hold(ByteRange range, Access access);
  // `task` runs when the result of Pin::OverlapsAbandonedRequest may have changed.
  void AfterChange(Task task) { same_memory_->waiting.push_back(std::move(task)); }
  // For borrowed memory: how many other live sessions have the same bytes.
  uint32_t CountOtherOwners() const;

  // Fails if the memory has been damaged. The lease is then lost permanently.
  Result<> Verify();

  bool IsRegistered() const { return registration_ == Registration::kReady; }
  // The upstream cannot map it, so its tensors travel inline.
  bool IsCopied() const;
  bool IsReady() const { return IsRegistered() || IsCopied(); }
  // Whether the upstream has it, or may have it, though it is not in service.
  bool IsToUnregister() const { return !IsInService() && !IsAbsent() && !IsKept(); }
  // A request of the last daemon may still be using it.
  bool IsInherited() const { return inherited_; }
  // For holders of a pin. Fails if the region cannot be registered now.
  void WhenReady(Done<> ready);
  // Makes sure that nothing sent under this name can touch the region any more.
  void Fence(const std::string& name, Task fenced);

  // An ensemble's steps may still read through this name. See KeptRegistrations.
  void KeepRegistered(const std::string& name, const std::string& ensemble);
  // Whether it is kept, or will be if an ensemble that is reading it fails.
  bool MustStayRegistered() const;
  void PrepareHandOver();

  // Takes the next step, if one is due.
  void Reconcile();
  void UpstreamChanged();
  // Reports the upstream's list of regions. `name_then` was our name when the list was requested.
  void Listed(const RegionList& listed, const std::string& name_then);

  LeaseId Id() const { return id_; }
  const LeaseTerms& Terms() const { return terms_; }
  const Session& Owner() const { return *terms_.owner; }
  bool OnHost() const { return terms_.pool.kind == v1::MEMORY_KIND_HOST; }
  bool IsBorrowed() const { return terms_.is_borrowed; }
  // Null until the memory is allocated, and again once it is being freed.
  Backing* Bytes() const { return backing_.get(); }
  const RegionAddress& Address() const { return backing_->Address(); }
  bool IsPinned() const { return !pins_.empty(); }
  bool IsLeased() const { return tenure_ == Tenure::kLeased; }
  bool IsInService() const { return IsLeased() && !lost_; }
  bool IsDraining() const { return tenure_ >= Tenure::kDraining; }
  // The scheduler whose workers may block on its memory.
  Scheduler& Workers() const {
    return OnHost() || IsBorrowed() ? context_.scheduler : context_.gpu_workers;
  }
  // The registration's name. Empty if there is none, or if it is inherited and not yet found.
  const std::string& Name() const { return name_; }
  v1::LeaseInfo Info() const;
  v1::LeaseStatus Status() const;
  // The number of the request whose outputs it was made for; 0 if there is none.
  uint64_t MadeFor() const { return made_for_; }
  void SetMadeFor(uint64_t request) { made_for_ = request; }

 private:
  friend class Pin;
  enum class Tenure : uint8_t { kAllocating, kLeased, kDraining, kGone };
  enum class Registration : uint8_t { kAbsent, kRegistering, kReady, kFencing };
  struct Held {
    bool ConflictsWith(ByteRange other, Access other_access) const {
      return range.Overlaps(other) && (access == Access::kWrite || other_access == Access::kWrite);
    }

    ByteRange range;
    Access access;
    TimePoint abandoned = TimePoint::max();
    bool for_ensemble = false;
  };
  // The borrowed regions of all sessions that have the same file or CUDA handle, as when a
  // restarted worker registers the file that its predecessor's last request is still writing.
  struct SameMemory {
    std::set<std::pair<SessionId, const Region*>> by_owner;
    std::vector<Task> waiting;
  };

  void OnAllocated(Result<std::unique_ptr<Backing>> allocated);
  void ReconcileSoon();
  void DrainKept();
  // Whether it stays registered, and its client may still map it.
  bool AwaitsRelease() const { return IsKept() && !released_ && !Owner().exit && !IsBorrowed(); }
  std::optional<Error> Obstacle() const;
  void WakeWaiters();
  void DecideGrant();
  void Grant();
  void Save() const;
  void CountAsReclaimable();
  void Free();

  bool IsAbsent() const { return registration_ == Registration::kAbsent; }
  bool IsKept() const;
  bool NeedsRegistration() const { return !lost_ && (!IsDraining() || IsPinned()); }
  void StepRegistration();
  void RegisterInTurn();
  void OnRegistered(const std::string& name, const Result<>& registered);
  bool CheckAddress();
  // The name is gone upstream, or no longer matters.
  void DropRegistration();

  Regions& regions_;
  BrokerContext& context_;
  const LeaseId id_;
  const std::string file_name_;
  LeaseTerms terms_;
  Charges charges_;
  std::unique_ptr<Backing> backing_;
  // Null unless it is borrowed.
  std::shared_ptr<SameMemory> same_memory_;
  const TimePoint created_ = context_.scheduler.Now();
  uint64_t made_for_ = 0;

  Tenure tenure_ = Tenure::kAllocating;
  bool allocating_ = backing_ == nullptr;
  bool open_in_client_ = false;
  bool released_ = terms_.is_staging;
  bool is_reclaimable_ = false;
  std::optional<Error> lost_;
  std::list<Held> pins_;
  Granted granted_;
  Timer release_timer_;
  std::vector<Task> awaiting_gone_;

  Registration registration_ = Registration::kAbsent;
  std::string name_;
  std::string kept_name_;
  bool inherited_ = false;
  bool unregistering_ = false;
  // Why the upstream refused the last attempt. The cause may have been fixed since.
  std::optional<Error> refusal_;
  std::vector<Done<>> awaiting_ready_;
  std::vector<Task> awaiting_fence_;
};

}  // namespace tensorlease::daemon
