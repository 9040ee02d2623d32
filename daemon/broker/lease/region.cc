#include "broker/lease/region.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {

namespace {

constexpr uint64_t kMostRegistering = 8;

}  // namespace

Pin::~Pin() {
  if (region_ == nullptr) {
    return;
  }
  region_->pins_.erase(held_);
  if (SameFileRegions* same_file = region_->Borrowed()) {
    same_file->NoteChange();
  }
  if (!region_->NeedsRegistration()) {
    region_->ReconcileSoon();
  }
}

Region::Region(RegionContext& context, LeaseId id, std::string file_name, LeaseTerms terms,
               Charges charges)
    : context_(context),
      id_(id),
      file_name_(std::move(file_name)),
      terms_(std::move(terms)),
      charges_(std::move(charges)),
      created_(context.scheduler.Now()),
      released_(terms_.is_staging),
      registration_(context.scheduler, context.upstream, file_name_, terms_.pool.kind) {}

void Region::Open(std::unique_ptr<Backing> borrowed, Done<> granted) {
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
    kept_name_ = context_.kept.FindIdle(Address().key);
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

Result<Pin> Region::Hold(const v1::Slice& slice, Access access) {
  const uint64_t lease = Number(id_);
  if (lost_) {
    return Failure(*lost_);
  }
  if (tenure_ != Tenure::kLeased) {
    return Fail(v1::REASON_LEASE_UNKNOWN, "lease {} has not been granted", lease);
  }
  const ByteRange range = {.offset = slice.offset(), .size = slice.byte_size()};
  if (range.End() > terms_.byte_size) {
    return Fail(v1::REASON_SLICE_OUT_OF_RANGE,
                "{} bytes at offset {} do not fit in lease {}, which has {}", range.size,
                range.offset, lease, terms_.byte_size);
  }
  for (const Held& held : pins_) {
    if (held.ConflictsWith(range, access) && Borrowed() == nullptr) {
      return Fail(v1::REASON_SLICE_BUSY,
                  "{} bytes at offset {} of lease {} are busy: a request that has not settled may "
                  "still {} them. Use another slice, or wait with Settle",
                  range.size, range.offset, lease, held.access == Access::kRead ? "read" : "write");
    }
  }
  return Pin(shared_from_this(), pins_.insert(pins_.end(), {range, access}));
}

bool Region::HasPinAbandonedBy(TimePoint time, ByteRange range, Access access) const {
  return std::ranges::any_of(pins_, [&](const Held& held) {
    return held.abandoned <= time && held.ConflictsWith(range, access);
  });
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

void Region::KeepRegistered(const std::string& name, const std::string& ensemble) {
  // A client can free its own GPU memory at any time, so keeping that registered would not help.
  if (name != Name() || !IsRegistered() || (Borrowed() != nullptr && !OnHost())) {
    return;
  }
  saved::KeptRegistration kept;
  kept.set_name(kept_name_ = name);
  kept.set_key(Address().key);
  kept.set_ensemble(ensemble);
  kept.set_holds_memory(Borrowed() != nullptr || !OnHost());
  context_.kept.Keep(kept);
}

bool Region::MustStayRegistered() const {
  return IsKept() || std::ranges::any_of(pins_, [](const Held& held) {
           return held.for_ensemble && held.access == Access::kRead;
         });
}

void Region::PrepareHandOver() {
  if (!IsKept() || tenure_ == Tenure::kGone) {
    return;
  }
  if (OnHost() && open_in_client_ && Owner().ended) {
    Save();
  } else if (tenure_ == Tenure::kDraining) {
    context_.kept.NoteHoldsMemory(kept_name_);
  }
  if (std::ranges::count(pins_, Access::kWrite, &Held::access) == 0) {
    context_.kept.SaveAsIdle(kept_name_);
  }
}

void Region::Fence(const std::string& name, Task fenced) {
  context_.kept.Forget(name);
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
  if (IsInherited() && context_.kept.WasHandedOverIdle(Name())) {
    kept_name_ = Name();
    registration_.TakeOver();
  } else if (IsInherited()) {
    // Only a fence shows that the last daemon's requests no longer write.
    context_.kept.Forget(Name());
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
  if (tenure_ == Tenure::kDraining && IsAbsent() && pins_.empty() && !open_in_client_) {
    Free();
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
    if (tenure_ == Tenure::kDraining && (OnHost() || Borrowed() != nullptr || context_.exiting)) {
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

// After a restart every region must be registered again, and Triton does that on one thread. Queue
// the regions that no client is waiting for, so that they do not delay the others or health checks.
void Region::RegisterInTurn() {
  const bool is_awaited = granted_ || !pins_.empty() || !awaiting_ready_.empty();
  if (!is_awaited && context_.registering >= kMostRegistering) {
    if (!std::exchange(queued_to_register_, true)) {
      context_.to_register.push_back(weak_from_this());
    }
  } else if (CheckAddress()) {
    ++context_.registrations;
    ++context_.registering;
    registration_.Register(backing_->Address(), context_.new_secret(),
                           std::bind_front(&Region::OnRegistrationEnded, shared_from_this()));
  }
}

// A kept region's pages can be freed only by dropping them. That would zero the memory of a client
// that still maps it, so wait for that client.
void Region::DrainKept() {
  if (IsKept()) {
    registration_.Drop();
  }
  open_in_client_ = AwaitsRelease();
  if (open_in_client_) {
    terms_.owner->leases.emplace(id_, shared_from_this());
  } else {
    terms_.owner->leases.erase(id_);
  }
}

bool Region::AwaitsRelease() const {
  return IsKept() && !released_ && !Owner().exit && Borrowed() == nullptr;
}

void Region::OnRegistrationEnded() {
  --context_.registering;
  // The owner of a file can put another in its place while the upstream opens it.
  const bool may_be_another = Borrowed() != nullptr && IsRegistered();
  // The upstream gives the same error for a deleted file as for one that it may not open.
  const bool may_be_gone = registration_.Refusal() && NeedsRegistration();
  if (may_be_another || may_be_gone) {
    CheckAddress();
  }
  Reconcile();
  while (!context_.to_register.empty() && context_.registering < kMostRegistering) {
    const std::shared_ptr<Region> next = context_.to_register.front().lock();
    context_.to_register.pop_front();
    if (next != nullptr) {
      next->queued_to_register_ = false;
      next->Reconcile();
    }
  }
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

// Triton handles all calls except inference on one thread, so limit the registrations in flight.
bool Region::MayBeGrantedAhead() const {
  return terms_.register_meanwhile && tenure_ == Tenure::kAllocating && !lost_ &&
         context_.upstream.SharesHostMemory() && context_.registering < kMostRegistering;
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
  std::exchange(granted_, nullptr)({});
}

void Region::Save() const {
  saved::Item item;
  saved::Lease& lease = *item.mutable_lease();
  lease.set_id(Number(id_));
  lease.set_session_id(Number(Owner().id));
  lease.set_byte_size(terms_.byte_size);
  lease.set_file(OnHost() ? file_name_ : "");
  lease.set_inode(backing_->Address().inode);
  lease.set_fallback_reason(terms_.fallback_reason);
  lease.set_borrowed_key(Borrowed() != nullptr ? Address().key : "");
  context_.journal.Put(JournalKey(id_), item);
}

void Region::Free() {
  tenure_ = Tenure::kGone;
  release_timer_.reset();
  if (terms_.same_file != nullptr) {
    terms_.same_file->Remove(*this);
  }
  if (context_.exiting && !OnHost()) {
    // Other processes may still have it open, so keep it until this process exits.
    static auto& kept = *new std::vector<std::unique_ptr<Backing>>();
    kept.push_back(std::move(backing_));
  }
  const auto refund = [self = shared_from_this()](const std::function<void()>& drop_again) {
    self->context_.kept.KeepEmpty(self->kept_name_, drop_again);
    // Refund now, because a call to a hung upstream may keep this object alive for a long time.
    self->charges_.clear();
    self->context_.on_gone(*self);
    self->terms_.owner.reset();
    for (Task& waiter : std::exchange(self->awaiting_gone_, {})) {
      waiter();
    }
  };
  // Drop the pages only if the client has let go, since it may still be reading its results.
  const bool is_unmapped = (released_ && !context_.exiting) || Owner().exit == ClientExit::kSeen;
  const bool drops_pages = IsKept() && is_unmapped;
  if (IsKept() && !is_unmapped) {
    context_.kept.NoteHoldsMemory(kept_name_);
  }
  auto free = [backing = std::move(backing_), drops_pages]() mutable {
    const std::unique_ptr<Backing> freed = std::move(backing);
    return drops_pages ? freed->DropPages() : nullptr;
  };
  Workers().Offload(std::move(free), refund);
}

v1::LeaseInfo Region::Info() const {
  v1::LeaseInfo info;
  info.set_id(Number(id_));
  info.set_byte_size(terms_.byte_size);
  info.set_memory(terms_.pool.kind);
  info.set_fallback_reason(terms_.fallback_reason);
  if (OnHost()) {
    info.set_path(backing_->Address().path);
  } else {
    info.set_device(terms_.pool.name);
    info.set_cuda_ipc_handle(backing_->Address().ipc_handle);
    info.set_cuda_ipc_advice(backing_->Address().ipc_advice);
  }
  return info;
}

v1::LeaseStatus Region::Status() const {
  constexpr std::array kTenures = {"allocating", "leased", "draining", "draining"};
  v1::LeaseStatus status;
  status.set_id(Number(id_));
  status.set_session_id(Number(Owner().id));
  status.set_state(lost_ && tenure_ == Tenure::kLeased ? "lost"
                                                       : kTenures.at(static_cast<size_t>(tenure_)));
  status.set_registration(IsCopied() ? "copied" : registration_.StateName());
  status.set_memory(terms_.pool.name);
  status.set_byte_size(terms_.byte_size);
  status.set_age_ms(Milliseconds(context_.scheduler.Now() - created_));
  status.set_pins(pins_.size());
  status.set_path(backing_ != nullptr ? ValidUtf8(Address().path) : "");
  status.set_borrowed(Borrowed() != nullptr);
  if (Borrowed() != nullptr && IsInService()) {
    status.set_shared_with(Borrowed()->CountOtherOwners(*this));
  }
  status.set_fallback_reason(terms_.fallback_reason);
  return status;
}

}  // namespace tensorlease::daemon
