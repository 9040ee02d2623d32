// One region of shared memory. It has two small state machines: its Registration, and its tenure:
//
//   allocating -> leased -> draining -> gone
//
// Events only record facts, and Reconcile then takes the next step. So the first registration, a
// restart of the upstream or the daemon, a broken call and teardown all use the same code.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/scheduler.h"
#include "broker/arithmetic.h"
#include "broker/client_memory/same_file_regions.h"
#include "broker/events.h"
#include "broker/journal.h"
#include "broker/lease/kept_registrations.h"
#include "broker/lease/registration.h"
#include "broker/memory.h"
#include "broker/quota/quotas.h"
#include "broker/session/session.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

// What all regions share.
struct RegionContext {
  Scheduler& scheduler;
  Upstream& upstream;
  Journal& journal;
  Events& events;
  KeptRegistrations& kept;
  SecretSource new_secret;
  // Runs once the region's memory is freed and its charges are refunded.
  Function<void(const Region&)> on_gone;
  uint64_t registrations = 0;
  // The number of registrations that the upstream has not answered yet.
  uint64_t registering = 0;
  // Regions that no client is waiting for. They register when fewer registrations are in flight.
  std::deque<std::weak_ptr<Region>> to_register;
  // The daemon is about to exit, so nothing is waited for any more.
  bool exiting = false;
};

// A kind of memory, and the scheduler whose workers may block on it.
struct Source {
  Memory& memory;
  Scheduler& workers;
};

struct LeaseTerms {
  uint64_t AllocatedBytes() const { return RoundUp(byte_size, pool.granularity); }

  std::shared_ptr<Session> owner;
  const Source* source = nullptr;
  Pool pool;
  uint64_t byte_size = 0;
  std::string fallback_reason;
  // The lease may be granted before its registration has been answered.
  bool register_meanwhile = false;
  // Set if the memory is borrowed: the client's own.
  std::shared_ptr<SameFileRegions> same_file;
  // See staging.h. The client cannot open it, and the next daemon does not adopt it.
  bool is_staging = false;
};

enum class Access : uint8_t { kRead, kWrite };

class Pin;

class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(RegionContext& context, LeaseId id, std::string file_name, LeaseTerms terms,
         Charges charges);

  // Allocates and registers. While the upstream is down, or if its terms allow it, the lease is
  // granted unregistered.
  // Borrowed memory is given, and only registered.
  void Open(std::unique_ptr<Backing> borrowed, Done<> granted);
  // In place of Open, for memory that the last daemon left.
  void Adopt(std::unique_ptr<Backing> backing);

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
  Result<Pin> Hold(const v1::Slice& slice, Access access);
  bool HasPinAbandonedBy(TimePoint time, ByteRange range, Access access) const;

  // Fails if the memory has been damaged. The lease is then lost permanently.
  Result<> Verify();

  bool IsRegistered() const { return registration_.Is(Registration::State::kReady); }
  // The upstream cannot map it, so its tensors travel inline.
  bool IsCopied() const;
  bool IsReady() const { return IsRegistered() || IsCopied(); }
  bool IsAbsent() const { return registration_.Is(Registration::State::kAbsent); }
  // A request of the last daemon may still be using it.
  bool IsInherited() const { return registration_.IsInherited(); }
  // For holders of a pin. Fails if the region cannot be registered now.
  void WhenReady(Done<> ready);

  // An ensemble's steps may still read through this name. See KeptRegistrations.
  void KeepRegistered(const std::string& name, const std::string& ensemble);
  bool IsKept() const { return !kept_name_.empty() && context_.kept.Has(kept_name_); }
  // Whether it is kept, or will be if an ensemble that is reading it fails.
  bool MustStayRegistered() const;
  void PrepareHandOver();

  // Makes sure that nothing sent under this name can touch the region any more.
  void Fence(const std::string& name, Task fenced);
  // Fences everything that the last daemon sent. It may run `fenced` at once.
  void FenceInherited(Task fenced);

  void UpstreamChanged();
  // Reports the upstream's list of regions. `name_then` was our name when the list was requested.
  void Listed(const RegionList& listed, const std::string& name_then);

  LeaseId Id() const { return id_; }
  const Session& Owner() const { return *terms_.owner; }
  const Pool& InPool() const { return terms_.pool; }
  bool OnHost() const { return terms_.pool.kind == v1::MEMORY_KIND_HOST; }
  // Null unless it is borrowed.
  SameFileRegions* Borrowed() const { return terms_.same_file.get(); }
  // Valid only once the region has its memory. A borrowed region always has it.
  const RegionAddress& Address() const { return backing_->Address(); }
  bool HasHandle(const std::string& handle) const {
    return backing_ != nullptr && Address().ipc_handle == handle;
  }
  Result<> RemoveFile() { return backing_->RemoveFile(); }
  bool IsStaging() const { return terms_.is_staging; }
  bool IsPinned() const { return !pins_.empty(); }
  bool IsLeased() const { return tenure_ == Tenure::kLeased; }
  bool IsInService() const { return IsLeased() && !lost_; }
  Scheduler& Workers() const { return terms_.source->workers; }
  // The name of the current registration, or empty if there is none.
  const std::string& Name() const { return registration_.Name(); }
  // The bytes of its pool that are waiting to be freed. Borrowed memory is in no pool.
  uint64_t DrainingBytes() const {
    return tenure_ >= Tenure::kDraining && Borrowed() == nullptr ? terms_.AllocatedBytes() : 0;
  }
  // The number of the request whose outputs it was made for; 0 if there is none.
  uint64_t MadeFor() const { return made_for_; }
  void SetMadeFor(uint64_t request) { made_for_ = request; }
  v1::LeaseInfo Info() const;
  v1::LeaseStatus Status() const;

 private:
  friend class Pin;
  enum class Tenure : uint8_t { kAllocating, kLeased, kDraining, kGone };
  struct Held {
    bool ConflictsWith(ByteRange other, Access other_access) const {
      return range.Overlaps(other) && (access == Access::kWrite || other_access == Access::kWrite);
    }

    ByteRange range;
    Access access;
    TimePoint abandoned = TimePoint::max();
    bool for_ensemble = false;
  };

  void OnAllocated(Result<std::unique_ptr<Backing>> allocated);

  void Reconcile();
  Task ReconcileLater();
  void ReconcileSoon() { context_.scheduler.Soon(ReconcileLater()); }
  void StepRegistration();
  void RegisterInTurn();
  void DrainKept();
  // Whether it stays registered, and its client may still map it.
  bool AwaitsRelease() const;
  void OnRegistrationEnded();
  bool CheckAddress();
  void WakeWaiters();
  bool MayBeGrantedAhead() const;
  void DecideGrant();
  void Grant();
  bool NeedsRegistration() const;
  std::optional<Error> Obstacle() const;
  void Save() const;
  void Free();

  RegionContext& context_;
  LeaseId id_;
  std::string file_name_;
  LeaseTerms terms_;
  Charges charges_;
  TimePoint created_;
  uint64_t made_for_ = 0;

  Tenure tenure_ = Tenure::kAllocating;
  bool allocating_ = false;
  bool open_in_client_ = false;
  bool released_ = false;
  bool queued_to_register_ = false;
  std::string kept_name_;
  std::unique_ptr<Backing> backing_;
  std::optional<Error> lost_;
  std::list<Held> pins_;
  Done<> granted_;
  Timer release_timer_;

  Registration registration_;
  std::vector<Done<>> awaiting_ready_;
  std::vector<Task> awaiting_gone_;
};

// A request's, Write's or Read's hold on one slice. Use it on the loop, except for `Bytes`.
class Pin {
 public:
  Pin(Pin&& other) noexcept = default;
  Pin& operator=(Pin&& other) = delete;
  ~Pin();

  Region& In() const { return *region_; }
  bool Overlaps(const v1::Slice& slice) const {
    return LeaseId{slice.lease_id()} == region_->Id() &&
           held_->range.Overlaps({slice.offset(), slice.byte_size()});
  }
  bool Writes() const { return held_->access == Access::kWrite; }
  Backing& Bytes() const { return *region_->backing_; }

  // Records when the caller stops waiting for a request that the upstream still has.
  void SetAbandoned(TimePoint time) const { held_->abandoned = time; }
  // Records that the request went to an ensemble that may fail before all of its steps have ended.
  void SetSentToEnsemble() const { held_->for_ensemble = true; }
  // Whether an abandoned request may still touch this slice of borrowed memory.
  bool OverlapsAbandonedRequest() const {
    return In().Borrowed() != nullptr &&
           In().Borrowed()->OverlapAbandonedRequest(In(), held_->range, held_->access);
  }

 private:
  friend class Region;
  Pin(std::shared_ptr<Region> region, std::list<Region::Held>::iterator held)
      : region_(std::move(region)), held_(held) {}

  std::shared_ptr<Region> region_;
  std::list<Region::Held>::iterator held_;
};

}  // namespace tensorlease::daemon
