#include "broker/lease/region.h"

#include <array>
#include <functional>

#include "base/log.h"
#include "base/text.h"
#include "broker/lease/regions.h"

namespace tensorlease::daemon {

Region::Region(Regions& regions, LeaseId id, std::string file_name, LeaseTerms terms,
               Charges charges, std::unique_ptr<Backing> backing)
    : regions_(regions),
      context_(regions.context),
      id_(id),
      file_name_(std::move(file_name)),
      terms_(std::move(terms)),
      charges_(std::move(charges)),
      backing_(std::move(backing)) {
  if (terms_.is_staging) {
    CountAsReclaimable();
  } else if (IsBorrowed()) {
    const Region* twin = regions_.Find([this](const Region& other) {
      return other.IsBorrowed() && other.Bytes() && other.Address().HasSameBytes(Address());
    });
    same_memory_ = twin != nullptr ? twin->same_memory_ : std::make_shared<SameMemory>();
    same_memory_->by_owner.emplace(Owner().id, this);
  }
}

void Region::Open(Granted granted) {
  granted_ = std::move(granted);
  if (IsBorrowed()) {
    ReconcileSoon();
    return;
  }
  auto allocate = [&memory = OnHost() ? context_.host_memory : context_.cuda_memory,
                   allocation = terms_.AllocationNamed(file_name_)] {
    return memory.Allocate(allocation);
  };
  // Allocating this few bytes on the loop is faster than handing the work to a worker.
  constexpr uint64_t kMostBytesOnLoop = uint64_t{64} << 10;
  if (OnHost() && terms_.AllocatedBytes() <= kMostBytesOnLoop) {
    context_.scheduler.Soon(
        [self = shared_from_this(), allocate] { self->OnAllocated(allocate()); });
  } else {
    Workers().Offload(allocate, std::bind_front(&Region::OnAllocated, shared_from_this()));
  }
}

void Region::Adopt() {
  tenure_ = Tenure::kLeased;
  registration_ = Registration::kFencing;
  inherited_ = true;
  if (!IsBorrowed()) {
    // Look now, because we may learn of the client's exit before the upstream has listed its
    // regions.
    kept_name_ = regions_.kept.FindByKey(Address().key, /*only_if_idle=*/true);
  }
}

void Region::OnAllocated(Result<std::unique_ptr<Backing>> allocated) {
  allocating_ = false;
  if (allocated) {
    backing_ = std::move(*allocated);
  } else {
    lost_ = std::move(allocated.error());
  }
  if (terms_.register_meanwhile && OnHost() && tenure_ == Tenure::kAllocating && !lost_ &&
      context_.upstream.SharesHostMemory() && !regions_.AreManyRegistering()) {
    Grant();
  }
  Reconcile();
}

void Region::Release() {
  released_ = true;
  TakeBack();
}

void Region::ReleaseAfter(Duration delay) {
  release_timer_ = context_.scheduler.After(delay, [this] { Release(); });
}

void Region::TakeBack() {
  open_in_client_ = false;
  Evict();
}

void Region::Evict() {
  if (tenure_ == Tenure::kGone) {
    return;
  }
  tenure_ = Tenure::kDraining;
  context_.journal.Erase(JournalKey(id_));
  // A Release may come before DrainKept has run, and must find the lease.
  open_in_client_ |= OnHost() && AwaitsRelease();
  if (!open_in_client_) {
    terms_.owner->leases.erase(id_);
  }
  ReconcileSoon();
}

void Region::Revoke(const std::string& cause) {
  Lose(cause);
  if (!open_in_client_) {
    terms_.owner->lost_leases.emplace(id_, *lost_);
  }
  Evict();
}

Result<> Region::Verify() {
  if (!lost_ && backing_ != nullptr) {
    backing_->Verify().map_error([this](const Error& cause) { Lose(cause.message()); });
  }
  return lost_ ? Failure(*lost_) : Result<>();
}

void Region::Lose(const std::string& cause) {
  lost_ = LeaseLost(id_, cause);
  Log(Severity::kWarning, "{}: {}", Owner().Describe(), lost_->message());
  if (IsLeased()) {
    context_.events.Add(fmt::format("lost lease {}: {}", Number(id_), cause), &Owner());
    Owner().ReportLost(id_, *lost_);
  }
  ReconcileSoon();
}

void Region::ReconcileSoon() {
  context_.scheduler.Soon([self = shared_from_this()] { self->Reconcile(); });
}

void Region::Reconcile() {
  if (tenure_ == Tenure::kGone || allocating_) {
    return;
  }
  StepRegistration();
  if (tenure_ == Tenure::kDraining && pins_.empty() && !kept_name_.empty() && OnHost()) {
    DrainKept();
  }
  WakeWaiters();
  if (IsBorrowed()) {
    context_.scheduler.Wake(same_memory_->waiting);
  }
  DecideGrant();
  if (tenure_ != Tenure::kDraining || !pins_.empty() || open_in_client_) {
    return;
  }
  if (IsAbsent()) {
    Free();
  } else if (context_.upstream.Available() && !IsKept()) {
    CountAsReclaimable();
  }
}

// A kept region's pages can be freed only by dropping them. That would zero the memory of a client
// that still maps it, so wait for that client.
void Region::DrainKept() {
  if (IsKept()) {
    DropRegistration();
  }
  open_in_client_ = AwaitsRelease();
  if (open_in_client_) {
    terms_.owner->leases.emplace(id_, shared_from_this());
  } else {
    terms_.owner->leases.erase(id_);
  }
}

void Region::CountAsReclaimable() {
  if (!std::exchange(is_reclaimable_, true) && !IsBorrowed()) {
    Usage& usage = terms_.owner->reclaimable;
    charges_.emplace_back(usage.Of(MemoryOf(terms_.pool)), terms_.AllocatedBytes());
    charges_.emplace_back(usage.Of(Resource::kLeases), 1);
  }
}

// Returns the error that keeps the region from becoming ready, if there is one.
std::optional<Error> Region::Obstacle() const {
  if (lost_ || (refusal_ && !IsCopied())) {
    return lost_ ? lost_ : refusal_;
  }
  Result<> available = context_.upstream.Available();
  return available ? std::nullopt : std::optional(std::move(available.error()));
}

void Region::WakeWaiters() {
  if (awaiting_ready_.empty()) {
    return;
  }
  const std::optional<Error> obstacle = Obstacle();
  if (!obstacle && !IsReady()) {
    return;
  }
  for (Done<>& waiter : std::exchange(awaiting_ready_, {})) {
    context_.scheduler.Soon(
        std::bind_front(std::move(waiter), obstacle ? Failure(*obstacle) : Result<>()));
  }
}

void Region::DecideGrant() {
  if (!granted_) {
    return;
  }
  const std::optional<Error> obstacle = Obstacle();
  if (tenure_ == Tenure::kDraining) {
    std::exchange(granted_, nullptr)(Failure(Owner().ended.value_or(
        MakeError(v1::REASON_CANCELLED, "the lease was released before it was granted"))));
  } else if (obstacle && obstacle->reason() != v1::REASON_UPSTREAM_UNAVAILABLE) {
    Release();
    std::exchange(granted_, nullptr)(Failure(*obstacle));
  } else if (obstacle || IsReady()) {
    Grant();
  }
}

void Region::Grant() {
  tenure_ = Tenure::kLeased;
  open_in_client_ = !OnHost() && !IsBorrowed();
  if (!terms_.is_staging) {
    Save();
  }
  std::exchange(granted_, nullptr)(shared_from_this());
}

void Region::Free() {
  tenure_ = Tenure::kGone;
  CountAsReclaimable();
  release_timer_.reset();
  if (IsBorrowed()) {
    same_memory_->by_owner.erase({Owner().id, this});
  }
  if (regions_.exiting && !OnHost()) {
    // Other processes may still have it open, so keep it until this process exits.
    static auto& kept = *new std::vector<std::unique_ptr<Backing>>();
    kept.push_back(std::move(backing_));
  }
  const auto refund = [this, self = shared_from_this()](const std::function<void()>& drop_again) {
    regions_.kept.KeepEmpty(kept_name_, drop_again);
    // Refund now, because a call to a hung upstream may keep this object alive for a long time.
    charges_.clear();
    regions_.all.erase(id_);
    context_.waiting_room.Review();
    // Freeing may be the first call to meet a GPU's failure.
    if (!OnHost()) {
      regions_.VerifyGpuLeases();
    }
    terms_.owner.reset();
    for (Task& waiter : std::exchange(awaiting_gone_, {})) {
      waiter();
    }
  };
  // Drop the pages only if the client has let go, since it may still be reading its results.
  const bool is_unmapped = (released_ && !regions_.exiting) || Owner().exit == ClientExit::kSeen;
  const bool drops_pages = IsKept() && is_unmapped;
  if (IsKept() && !is_unmapped) {
    regions_.kept.NoteHoldsMemory(kept_name_);
  }
  auto free = [backing = std::move(backing_), drops_pages]() mutable {
    const std::unique_ptr<Backing> freed = std::move(backing);
    return drops_pages ? freed->DropPages() : nullptr;
  };
  Workers().Offload(std::move(free), refund);
}

uint32_t Region::CountOtherOwners() const {
  uint32_t count = 0;
  SessionId counted_last = kNoSession;
  for (const auto& [owner, other] : same_memory_->by_owner) {
    if (owner != counted_last && owner != Owner().id && other->IsInService()) {
      counted_last = owner;
      ++count;
    }
  }
  return count;
}

void Region::Save() const {
  saved::Item item;
  saved::Lease& lease = *item.mutable_lease();
  lease.set_id(Number(id_));
  lease.set_session_id(Number(Owner().id));
  lease.set_byte_size(terms_.byte_size);
  lease.set_file(OnHost() ? file_name_ : "");
  lease.set_inode(Address().inode);
  lease.set_fallback_reason(terms_.fallback_reason);
  lease.set_borrowed_key(IsBorrowed() ? Address().key : "");
  context_.journal.Put(JournalKey(id_), item);
}

v1::LeaseInfo Region::Info() const {
  v1::LeaseInfo info;
  info.set_id(Number(id_));
  info.set_byte_size(terms_.byte_size);
  info.set_memory(terms_.pool.kind);
  info.set_fallback_reason(terms_.fallback_reason);
  if (OnHost()) {
    info.set_path(Address().path);
  } else {
    info.set_device(terms_.pool.name);
    info.set_cuda_ipc_handle(Address().ipc_handle);
    info.set_cuda_ipc_advice(Address().ipc_advice);
  }
  return info;
}

v1::LeaseStatus Region::Status() const {
  constexpr std::array kTenures = {"allocating", "leased", "draining", "draining"};
  constexpr std::array kRegistrations = {"absent", "registering", "ready", "fencing"};
  v1::LeaseStatus status;
  status.set_id(Number(id_));
  status.set_session_id(Number(Owner().id));
  status.set_state(lost_ && IsLeased() ? "lost" : kTenures.at(static_cast<size_t>(tenure_)));
  status.set_registration(IsCopied() ? "copied"
                                     : kRegistrations.at(static_cast<size_t>(registration_)));
  status.set_memory(terms_.pool.name);
  status.set_byte_size(terms_.byte_size);
  status.set_age_ms(Milliseconds(context_.scheduler.Now() - created_));
  status.set_pins(pins_.size());
  status.set_path(backing_ != nullptr ? ValidUtf8(Address().path) : "");
  status.set_borrowed(IsBorrowed());
  status.set_shared_with(IsBorrowed() && IsInService() ? CountOtherOwners() : 0);
  status.set_fallback_reason(terms_.fallback_reason);
  return status;
}

}  // namespace tensorlease::daemon
