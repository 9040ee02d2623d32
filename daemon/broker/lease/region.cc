#include "broker/lease/region.h"

#include <functional>

#include "base/log.h"
#include "broker/lease/regions.h"

namespace tensorlease::daemon {

Region::Region(BrokerContext& context, Regions& regions, LeaseId id, std::string file_name,
               LeaseTerms terms, Charges charges)
    : context_(context),
      regions_(regions),
      id_(id),
      file_name_(std::move(file_name)),
      terms_(std::move(terms)),
      charges_(std::move(charges)),
      created_(context.scheduler.Now()),
      released_(terms_.is_staging),
      registration_(context.scheduler, context.upstream, file_name_, terms_.pool.kind) {
  if (IsStaging()) {
    CountAsReclaimable();
  }
}

void Region::Open(std::unique_ptr<Backing> borrowed, Granted granted) {
  granted_ = std::move(granted);
  if (borrowed != nullptr) {
    backing_ = std::move(borrowed);
    terms_.same_file->Add(*this);
    ReconcileSoon();
    return;
  }
  allocating_ = true;
  const Allocation allocation = {.pool = terms_.pool,
                                 .name = file_name_,
                                 .byte_size = terms_.AllocatedBytes(),
                                 .uid = IsStaging() ? 0 : Owner().caller.uid,
                                 .is_optional = IsStaging()};
  auto allocate = [&memory = terms_.source->memory, allocation] {
    return memory.Allocate(allocation);
  };
  // Allocating this few bytes on the loop is faster than handing the work to a worker.
  constexpr uint64_t kMostBytesOnLoop = uint64_t{64} << 10;
  if (OnHost() && allocation.byte_size <= kMostBytesOnLoop) {
    context_.scheduler.Soon(
        [self = shared_from_this(), allocate] { self->OnAllocated(allocate()); });
  } else {
    Workers().Offload(std::move(allocate),
                      std::bind_front(&Region::OnAllocated, shared_from_this()));
  }
}

void Region::Adopt(std::unique_ptr<Backing> backing) {
  backing_ = std::move(backing);
  tenure_ = Tenure::kLeased;
  registration_.Inherit();
  if (terms_.same_file != nullptr) {
    terms_.same_file->Add(*this);
  } else {
    // Look now, because we may learn of the client's exit before the upstream has listed its
    // regions.
    kept_name_ = regions_.Kept().FindIdle(Address().key);
  }
}

void Region::OnAllocated(Result<std::unique_ptr<Backing>> allocated) {
  allocating_ = false;
  if (allocated) {
    backing_ = std::move(*allocated);
  } else {
    lost_ = std::move(allocated.error());
  }
  if (MayBeGrantedAhead()) {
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
  if (tenure_ == Tenure::kLeased) {
    context_.events.Add(Owner(), fmt::format("lost lease {}: {}", Number(id_), cause));
    Owner().ReportLost(id_, *lost_);
  }
  ReconcileSoon();
}

void Region::WhenReady(Done<> ready) {
  registration_.ForgetRefusal();
  awaiting_ready_.push_back(std::move(ready));
  ReconcileSoon();
}

void Region::Fence(const std::string& name, Task fenced) {
  regions_.Kept().Forget(name);
  registration_.StartFence(name, std::move(fenced));
  ReconcileSoon();
}

void Region::FenceInherited(Task fenced) {
  if (IsInherited()) {
    Fence(Name(), std::move(fenced));
  } else {
    fenced();
  }
}

void Region::UpstreamChanged() {
  registration_.ForgetRefusal();
  ReconcileSoon();
}

void Region::Listed(const RegionList& listed, const std::string& name_then) {
  registration_.FindInherited(listed);
  if (IsInherited() && regions_.Kept().WasHandedOverIdle(Name())) {
    kept_name_ = Name();
    registration_.TakeOver();
  } else if (IsInherited()) {
    // Only a fence shows that the last daemon's requests no longer write.
    regions_.Kept().Forget(Name());
  }
  if (!name_then.empty() && name_then == Name() && !listed.contains(name_then)) {
    registration_.Drop();
  }
  ReconcileSoon();
}

Task Region::ReconcileLater() {
  return [self = shared_from_this()] { self->Reconcile(); };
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
  if (terms_.same_file != nullptr) {
    terms_.same_file->NoteChange();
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

void Region::CountAsReclaimable() {
  if (!std::exchange(is_reclaimable_, true) && Borrowed() == nullptr) {
    Usage& usage = terms_.owner->reclaimable;
    charges_.emplace_back(usage.Of(OnHost() ? Resource::kMemory : Resource::kGpuMemory),
                          terms_.AllocatedBytes());
    charges_.emplace_back(usage.Of(Resource::kLeases), 1);
  }
}

bool Region::IsCopied() const {
  if (!IsAbsent()) {
    return false;
  }
  // If Triton refuses only GPU memory, falling back to host memory is better than copying.
  const Upstream::Copies policy = context_.upstream.CopyPolicy();
  return policy == Upstream::Copies::kAll ||
         (policy == Upstream::Copies::kIfRefused && OnHost() && registration_.Refusal());
}

bool Region::NeedsRegistration() const {
  return !lost_ && (tenure_ <= Tenure::kLeased || !pins_.empty());
}

// Returns the error that keeps the region from becoming ready, if there is one.
std::optional<Error> Region::Obstacle() const {
  if (lost_ || (registration_.Refusal() && !IsCopied())) {
    return lost_ ? lost_ : registration_.Refusal();
  }
  Result<> available = context_.upstream.Available();
  return available ? std::nullopt : std::optional(std::move(available.error()));
}

void Region::StepRegistration() {
  if (!context_.upstream.Available()) {
    // We cannot fence while the upstream is down. A file can still be removed, because the
    // upstream's mapping keeps its pages. Its name is unregistered when the upstream is back.
    if (tenure_ == Tenure::kDraining &&
        (OnHost() || Borrowed() != nullptr || regions_.IsExiting())) {
      registration_.Drop();
    }
    return;
  }
  if (IsAbsent() && NeedsRegistration() && !registration_.Refusal() && !IsCopied()) {
    RegisterInTurn();
  }
  if (IsRegistered() && !NeedsRegistration() && pins_.empty() && !IsKept()) {
    registration_.StartFence(Name(), [] {});
  }
  registration_.TryFence(ReconcileLater());
}

void Region::RegisterInTurn() {
  const bool is_awaited = granted_ || !pins_.empty() || !awaiting_ready_.empty();
  if (!is_awaited && regions_.AreManyRegistering()) {
    regions_.RegisterLater(id_);
  } else if (CheckAddress()) {
    regions_.NoteRegistering();
    registration_.Register(backing_->Address(), context_.new_secret(),
                           std::bind_front(&Region::OnRegistrationEnded, shared_from_this()));
  }
}

void Region::OnRegistrationEnded() {
  regions_.NoteRegistered();
  // The owner of a file can put another in its place while the upstream opens it.
  const bool may_be_another = Borrowed() != nullptr && IsRegistered();
  // The upstream gives the same error for a deleted file as for one that it may not open.
  const bool may_be_gone = registration_.Refusal() && NeedsRegistration();
  if (may_be_another || may_be_gone) {
    CheckAddress();
  }
  Reconcile();
  regions_.RegisterWaiting();
}

bool Region::CheckAddress() {
  const Result<> intact = backing_->VerifyAddress();
  if (!intact) {
    Lose(intact.error().message());
  }
  return intact.has_value();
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

bool Region::MayBeGrantedAhead() const {
  return terms_.register_meanwhile && tenure_ == Tenure::kAllocating && !lost_ &&
         context_.upstream.SharesHostMemory() && !regions_.AreManyRegistering();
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
  open_in_client_ = !OnHost() && Borrowed() == nullptr;
  if (!IsStaging()) {
    Save();
  }
  std::exchange(granted_, nullptr)(shared_from_this());
}

void Region::Free() {
  tenure_ = Tenure::kGone;
  CountAsReclaimable();
  release_timer_.reset();
  if (terms_.same_file != nullptr) {
    terms_.same_file->Remove(*this);
  }
  if (regions_.IsExiting() && !OnHost()) {
    // Other processes may still have it open, so keep it until this process exits.
    static auto& kept = *new std::vector<std::unique_ptr<Backing>>();
    kept.push_back(std::move(backing_));
  }
  const auto refund = [self = shared_from_this()](const std::function<void()>& drop_again) {
    self->regions_.Kept().KeepEmpty(self->kept_name_, drop_again);
    // Refund now, because a call to a hung upstream may keep this object alive for a long time.
    self->charges_.clear();
    self->regions_.OnGone(*self);
    self->terms_.owner.reset();
    for (Task& waiter : std::exchange(self->awaiting_gone_, {})) {
      waiter();
    }
  };
  // Drop the pages only if the client has let go, since it may still be reading its results.
  const bool is_unmapped =
      (released_ && !regions_.IsExiting()) || Owner().exit == ClientExit::kSeen;
  const bool drops_pages = IsKept() && is_unmapped;
  if (IsKept() && !is_unmapped) {
    regions_.Kept().NoteHoldsMemory(kept_name_);
  }
  auto free = [backing = std::move(backing_), drops_pages]() mutable {
    const std::unique_ptr<Backing> freed = std::move(backing);
    return drops_pages ? freed->DropPages() : nullptr;
  };
  Workers().Offload(std::move(free), refund);
}

}  // namespace tensorlease::daemon
