// One region of shared memory, from its allocation to its end. It has two small state machines:
//
//   tenure        allocating -> leased -> draining -> gone
//   registration  absent -> registering -> ready -> fencing -> absent -> ...
//
// Events only record facts. Reconcile then takes the one step that the facts call for, so that the
// first registration, a restart of the upstream, a broken call and teardown all take the same path.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/scheduler.h"
#include "broker/account.h"
#include "broker/arithmetic.h"
#include "broker/memory.h"
#include "broker/session.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

// What all regions share.
struct RegionContext {
  Scheduler& scheduler;
  Upstream& upstream;
  // Starts each region's name, and is this daemon's alone.
  std::string name_prefix;
  Function<void(const Region&)> on_gone;
  uint64_t registrations = 0;
  // The daemon is about to exit, so nothing is waited for any more.
  bool exiting = false;
};

// A kind of memory, and the scheduler whose workers may block on it.
struct Source {
  Memory& memory;
  Scheduler& workers;
};

enum class Access : uint8_t { kRead, kWrite };

class Pin;

class Region : public std::enable_shared_from_this<Region> {
 public:
  struct Terms {
    LeaseId id;
    std::shared_ptr<Session> owner;
    Source source;
    Pool pool;
    uint64_t byte_size = 0;
    std::string fallback_reason;
    // Against the pool, for the size that is really allocated.
    Charge charge;
  };

  Region(RegionContext& context, Terms terms);

  // Allocates and registers. While the upstream is down, the lease is granted unregistered.
  void Open(Done<> granted);

  // The client has let go. The memory goes once no request can touch it.
  void Release();
  // The session has ended. Unlike a file's pages, GPU memory cannot be taken from under a client
  // that has it open, so a granted GPU lease drains but stays until Release.
  void Evict();

  // Holds a slice against other requests, and the memory against being freed.
  Result<Pin> Hold(const v1::Slice& slice, Access access);

  // Fails, for good, if the memory has been damaged.
  Result<> Verify();

  bool IsReady() const { return registration_ == Registration::kReady; }
  // For holders of a pin. Fails if the region cannot be registered now.
  void WhenReady(Done<> ready);

  // Makes sure that nothing sent under this name can touch the region any more.
  void Fence(const std::string& name, Task fenced);
  // The upstream has been seen not to know this name.
  void Forgotten(const std::string& name);
  void UpstreamChanged();

  LeaseId Id() const { return terms_.id; }
  const Session& Owner() const { return *terms_.owner; }
  const Pool& InPool() const { return terms_.pool; }
  bool OnHost() const { return terms_.pool.kind == v1::MEMORY_KIND_HOST; }
  Scheduler& Workers() const { return terms_.source.workers; }
  // That of the current registration; empty if there is none.
  const std::string& Name() const { return name_; }
  uint64_t DrainingBytes() const {
    return tenure_ >= Tenure::kDraining ? terms_.charge.Amount() : 0;
  }
  v1::LeaseInfo Info() const;
  v1::LeaseStatus Status() const;

 private:
  friend class Pin;
  enum class Tenure : uint8_t { kAllocating, kLeased, kDraining, kGone };
  enum class Registration : uint8_t { kAbsent, kRegistering, kReady, kFencing };
  struct Held {
    ByteRange range;
    Access access;
  };

  void OnAllocated(Result<std::unique_ptr<Backing>> allocated);
  void OnRegistered(const std::string& name, const Result<>& registered);
  void Lose(const Error& cause);

  void Reconcile();
  void ReconcileSoon();
  void StepRegistration();
  void StepTenure();
  void WakeWaiters();
  bool NeedsRegistration() const;
  std::optional<Error> Obstacle() const;
  void Register();
  void Unregister();
  void BecomeAbsent();
  void Free();

  std::string FileName() const;

  RegionContext& context_;
  Terms terms_;
  Charge owner_bytes_;
  Charge owner_count_;
  TimePoint created_;

  Tenure tenure_ = Tenure::kAllocating;
  bool allocating_ = false;
  bool open_in_client_ = false;
  std::unique_ptr<Backing> backing_;
  std::optional<Error> lost_;
  std::list<Held> pins_;
  Done<> granted_;

  Registration registration_ = Registration::kAbsent;
  std::string name_;
  uint64_t generation_ = 0;
  bool unregistering_ = false;
  std::optional<Error> refusal_;
  std::vector<Done<>> awaiting_ready_;
  std::vector<Task> awaiting_fence_;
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
  Backing& Bytes() const { return *region_->backing_; }

 private:
  friend class Region;
  Pin(std::shared_ptr<Region> region, std::list<Region::Held>::iterator held)
      : region_(std::move(region)), held_(held) {}

  std::shared_ptr<Region> region_;
  std::list<Region::Held>::iterator held_;
};

}  // namespace tensorlease::daemon
