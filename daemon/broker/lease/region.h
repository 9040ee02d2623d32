// One region of shared memory. It has two small state machines: its Registration, and its tenure:
//
//   allocating -> leased -> draining -> gone
//
// Events only record facts, and Reconcile then takes the next step. So the first registration, a
// restart of the upstream or the daemon, a broken call and teardown all use the same code.
//
// region.cc has those steps, pin.cc the pins, region_keeping.cc what a failed ensemble requires,
// and region_records.cc what is saved and reported.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "broker/arithmetic.h"
#include "broker/client_memory/same_file_regions.h"
#include "broker/context.h"
#include "broker/lease/registration.h"

namespace tensorlease::daemon {

class Pin;
class Region;
class Regions;

using Granted = Done<std::shared_ptr<Region>>;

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

class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(BrokerContext& context, Regions& regions, LeaseId id, std::string file_name,
         LeaseTerms terms, Charges charges);

  // Allocates and registers. While the upstream is down, or if its terms allow it, the lease is
  // granted unregistered.
  // Borrowed memory is given, and only registered.
  void Open(std::unique_ptr<Backing> borrowed, Granted granted);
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
  bool IsKept() const;
  // Whether it is kept, or will be if an ensemble that is reading it fails.
  bool MustStayRegistered() const;
  void PrepareHandOver();

  // Makes sure that nothing sent under this name can touch the region any more.
  void Fence(const std::string& name, Task fenced);
  // Fences everything that the last daemon sent. It may run `fenced` at once.
  void FenceInherited(Task fenced);

  // Takes the next step, if one is due.
  void Reconcile();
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
  void CountAsReclaimable();
  void Free();

  BrokerContext& context_;
  Regions& regions_;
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
  bool is_reclaimable_ = false;
  std::string kept_name_;
  std::unique_ptr<Backing> backing_;
  std::optional<Error> lost_;
  std::list<Held> pins_;
  Granted granted_;
  Timer release_timer_;

  Registration registration_;
  std::vector<Done<>> awaiting_ready_;
  std::vector<Task> awaiting_gone_;
};

}  // namespace tensorlease::daemon
