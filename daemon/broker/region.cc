#include "broker/region.h"

#include <array>
#include <functional>
#include <tuple>

#include "base/log.h"

namespace tensorlease::daemon {

Pin::~Pin() {
  if (region_ == nullptr) {
    return;
  }
  region_->pins_.erase(held_);
  if (!region_->NeedsRegistration()) {
    region_->ReconcileSoon();
  }
}

Region::Region(RegionContext& context, Terms terms)
    : context_(context),
      terms_(std::move(terms)),
      owner_bytes_(terms_.owner->held_bytes, terms_.charge.Amount()),
      owner_count_(terms_.owner->held_regions, 1),
      created_(context.scheduler.Now()) {}

void Region::Open(Done<> granted) {
  granted_ = std::move(granted);
  allocating_ = true;
  const Allocation allocation = {.pool = terms_.pool,
                                 .name = FileName(),
                                 .byte_size = terms_.charge.Amount(),
                                 .uid = terms_.owner->caller.uid};
  Workers().Offload(
      [&memory = terms_.source.memory, allocation] { return memory.Allocate(allocation); },
      std::bind_front(&Region::OnAllocated, shared_from_this()));
}

void Region::OnAllocated(Result<std::unique_ptr<Backing>> allocated) {
  allocating_ = false;
  if (allocated) {
    backing_ = std::move(*allocated);
  } else {
    lost_ = std::move(allocated.error());
  }
  Reconcile();
}

void Region::Release() {
  open_in_client_ = false;
  Evict();
}

void Region::Evict() {
  if (tenure_ == Tenure::kGone) {
    return;
  }
  tenure_ = Tenure::kDraining;
  if (!open_in_client_) {
    terms_.owner->leases.erase(terms_.id);
  }
  ReconcileSoon();
}

Result<Pin> Region::Hold(const v1::Slice& slice, Access access) {
  const uint64_t lease = Number(terms_.id);
  if (tenure_ != Tenure::kLeased) {
    return Fail(v1::REASON_LEASE_UNKNOWN, "lease {} has not been granted", lease);
  }
  if (lost_) {
    return Failure(*lost_);
  }
  const ByteRange range = {.offset = slice.offset(), .size = slice.byte_size()};
  if (range.End() > terms_.byte_size) {
    return Fail(v1::REASON_SLICE_OUT_OF_RANGE,
                "{} bytes at offset {} do not fit in lease {}, which has {}", range.size,
                range.offset, lease, terms_.byte_size);
  }
  for (const Held& held : pins_) {
    if (held.range.Overlaps(range) && (access == Access::kWrite || held.access == Access::kWrite)) {
      return Fail(v1::REASON_SLICE_BUSY,
                  "{} bytes at offset {} of lease {} are busy: a request that has not settled may "
                  "still {} them. Use another slice, or wait with Settle",
                  range.size, range.offset, lease, held.access == Access::kRead ? "read" : "write");
    }
  }
  return Pin(shared_from_this(), pins_.insert(pins_.end(), {range, access}));
}

Result<> Region::Verify() {
  if (!lost_ && backing_ != nullptr) {
    backing_->Verify().map_error([this](const Error& cause) { Lose(cause); });
  }
  return lost_ ? Failure(*lost_) : Result<>();
}

void Region::Lose(const Error& cause) {
  lost_ = MakeError(v1::REASON_LEASE_LOST,
                    fmt::format("lease {} is lost: {}", Number(terms_.id), cause.message()));
  Log(Severity::kWarning, "{}: {}", Owner().Describe(), lost_->message());
  if (tenure_ == Tenure::kLeased) {
    v1::OpenSessionResponse event;
    event.mutable_leases_lost()->add_lease_ids(Number(terms_.id));
    *event.mutable_leases_lost()->mutable_error() = *lost_;
    Owner().observer->Notify(event);
  }
  ReconcileSoon();
}

void Region::WhenReady(Done<> ready) {
  // What made the upstream refuse may have been put right since.
  refusal_.reset();
  awaiting_ready_.push_back(std::move(ready));
  ReconcileSoon();
}

void Region::Fence(const std::string& name, Task fenced) {
  if (name != name_) {
    // A name is given up only once it is gone upstream.
    context_.scheduler.Soon(std::move(fenced));
    return;
  }
  registration_ = Registration::kFencing;
  awaiting_fence_.push_back(std::move(fenced));
  ReconcileSoon();
}

void Region::Forgotten(const std::string& name) {
  if (name == name_) {
    BecomeAbsent();
    ReconcileSoon();
  }
}

void Region::UpstreamChanged() {
  refusal_.reset();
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
  WakeWaiters();
  StepTenure();
}

bool Region::NeedsRegistration() const {
  return !lost_ && (tenure_ <= Tenure::kLeased || !pins_.empty());
}

// Why the region is not on its way to being ready, if it is not.
std::optional<Error> Region::Obstacle() const {
  if (lost_ || refusal_) {
    return lost_ ? lost_ : refusal_;
  }
  Result<> available = context_.upstream.Available();
  return available ? std::nullopt : std::optional(std::move(available.error()));
}

void Region::StepRegistration() {
  if (!context_.upstream.Available()) {
    // There is no fence now. A file can go all the same, as the upstream's mapping keeps its
    // pages; its name is swept when the upstream is back.
    if (tenure_ == Tenure::kDraining && (OnHost() || context_.exiting)) {
      BecomeAbsent();
    }
    return;
  }
  if (registration_ == Registration::kAbsent && NeedsRegistration() && !refusal_) {
    Register();
  }
  if (registration_ == Registration::kReady && !NeedsRegistration() && pins_.empty()) {
    registration_ = Registration::kFencing;
  }
  if (registration_ == Registration::kFencing && !unregistering_) {
    Unregister();
  }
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

void Region::StepTenure() {
  if (granted_) {
    Result<> verdict;
    if (tenure_ == Tenure::kDraining) {
      verdict = Fail(v1::REASON_CANCELLED, "the session ended before its lease was granted");
    } else if (lost_ || refusal_) {
      verdict = Failure(lost_ ? *lost_ : *refusal_);
    } else if (!IsReady() && context_.upstream.Available()) {
      return;
    }
    if (verdict) {
      tenure_ = Tenure::kLeased;
      open_in_client_ = !OnHost();
    } else {
      Release();
    }
    std::exchange(granted_, nullptr)(std::move(verdict));
  }
  if (tenure_ == Tenure::kDraining && registration_ == Registration::kAbsent && pins_.empty() &&
      !open_in_client_) {
    Free();
  }
}

void Region::Register() {
  if (Result<> intact = backing_->VerifyAddress(); !intact) {
    Lose(intact.error());
    return;
  }
  registration_ = Registration::kRegistering;
  name_ = fmt::format("{}.{}", FileName(), ++generation_);
  ++context_.registrations;
  context_.upstream.Register(name_, backing_->Address(),
                             std::bind_front(&Region::OnRegistered, shared_from_this(), name_));
}

void Region::OnRegistered(const std::string& name, const Result<>& registered) {
  if (name != name_) {
    // The region gave up on an upstream that hung, which has now answered after all.
    if (registered) {
      context_.upstream.Unregister(name, terms_.pool.kind, [](const Result<>&) {});
    }
    return;
  }
  if (registered) {
    registration_ = Registration::kReady;
  } else if (registered.error().reason() == v1::REASON_REGISTRATION_FAILED) {
    refusal_ = registered.error();
    BecomeAbsent();
  } else {
    registration_ = Registration::kFencing;
  }
  Reconcile();
}

void Region::Unregister() {
  unregistering_ = true;
  auto on_reply = [self = shared_from_this(), name = name_](const Result<>& gone) {
    self->unregistering_ = false;
    if (gone && name == self->name_) {
      self->BecomeAbsent();
    }
    self->Reconcile();
  };
  context_.upstream.Unregister(name_, terms_.pool.kind, std::move(on_reply));
}

void Region::BecomeAbsent() {
  registration_ = Registration::kAbsent;
  name_.clear();
  for (Task& fenced : std::exchange(awaiting_fence_, {})) {
    context_.scheduler.Soon(std::move(fenced));
  }
}

void Region::Free() {
  tenure_ = Tenure::kGone;
  if (context_.exiting && !OnHost()) {
    // Others may still have it open. Exiting frees it no sooner than it must be.
    std::ignore = backing_.release();
  }
  const auto refund = [self = shared_from_this()] {
    self->context_.on_gone(*self);
    // An upstream that hangs may hold this object for long.
    self->owner_bytes_ = {};
    self->owner_count_ = {};
    self->terms_.charge = {};
    self->terms_.owner.reset();
  };
  Workers().RunOnWorker([backing = std::move(backing_)]() mutable { backing.reset(); }, refund);
}

std::string Region::FileName() const {
  return fmt::format("{}{}", context_.name_prefix, Number(terms_.id));
}

v1::LeaseInfo Region::Info() const {
  v1::LeaseInfo info;
  info.set_id(Number(terms_.id));
  info.set_byte_size(terms_.byte_size);
  info.set_memory(terms_.pool.kind);
  info.set_fallback_reason(terms_.fallback_reason);
  if (OnHost()) {
    info.set_path(backing_->Address().path);
  } else {
    info.set_device(terms_.pool.name);
    info.set_cuda_ipc_handle(backing_->Address().ipc_handle);
  }
  return info;
}

v1::LeaseStatus Region::Status() const {
  constexpr std::array kTenures = {"allocating", "leased", "draining", "draining"};
  constexpr std::array kRegistrations = {"absent", "registering", "ready", "fencing"};
  v1::LeaseStatus status;
  status.set_id(Number(terms_.id));
  status.set_session_id(Number(Owner().id));
  status.set_state(lost_ && tenure_ == Tenure::kLeased ? "lost"
                                                       : kTenures.at(static_cast<size_t>(tenure_)));
  status.set_registration(kRegistrations.at(static_cast<size_t>(registration_)));
  status.set_memory(terms_.pool.name);
  status.set_byte_size(terms_.byte_size);
  status.set_age_ms(Milliseconds(context_.scheduler.Now() - created_));
  status.set_pins(pins_.size());
  status.set_path(backing_ != nullptr ? backing_->Address().path : "");
  status.set_fallback_reason(terms_.fallback_reason);
  return status;
}

}  // namespace tensorlease::daemon
