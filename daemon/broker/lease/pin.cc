#include "broker/lease/pin.h"

#include <algorithm>

#include "base/text.h"
#include "broker/model.h"

namespace tensorlease::daemon {

Pin::~Pin() {
  if (region_ == nullptr) {
    return;
  }
  region_->pins_.erase(held_);
  if (region_->IsBorrowed()) {
    region_->context_.scheduler.Wake(region_->same_memory_->waiting);
  }
  if (!region_->NeedsRegistration()) {
    region_->ReconcileSoon();
  }
}

Result<Pin> Region::Hold(ByteRange range, Access access) {
  const uint64_t lease = Number(id_);
  if (lost_) {
    return Failure(*lost_);
  }
  if (tenure_ != Tenure::kLeased) {
    return Fail(v1::REASON_LEASE_UNKNOWN, "lease {} has not been granted", lease);
  }
  if (range.End() > terms_.byte_size) {
    return Fail(v1::REASON_SLICE_OUT_OF_RANGE,
                "{} bytes at offset {} do not fit in lease {}, which has {}", range.size,
                range.offset, lease, terms_.byte_size);
  }
  for (const Held& held : pins_) {
    if (held.ConflictsWith(range, access) && !IsBorrowed()) {
      return Fail(v1::REASON_SLICE_BUSY,
                  "{} bytes at offset {} of lease {} are busy: a request that has not settled may "
                  "still {} them. Use another slice, or wait with Settle",
                  range.size, range.offset, lease, held.access == Access::kRead ? "read" : "write");
    }
  }
  return Pin(shared_from_this(), pins_.insert(pins_.end(), {range, access}));
}

bool Pin::OverlapsAbandonedRequest() const {
  if (!region_->IsBorrowed()) {
    return false;
  }
  // A client's deadline expires just before ours, and its next request may arrive in between.
  const TimePoint soon = region_->context_.scheduler.Now() + std::chrono::milliseconds(5);
  const auto conflicts = [&](const Region::Held& held) {
    return held.abandoned <= soon && held.ConflictsWith(held_->range, held_->access);
  };
  return std::ranges::any_of(region_->same_memory_->by_owner, [&](const auto& entry) {
    // The last daemon's requests may touch any byte of an inherited region.
    return entry.second->IsInherited() || std::ranges::any_of(entry.second->pins_, conflicts);
  });
}

Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access) {
  ASSIGN_OR_RETURN(region, session.FindLease(slice.lease_id()));
  return region->Hold({slice.offset(), slice.byte_size()}, access);
}

const Pin& PinOf(const std::vector<Pin>& pins, const v1::Slice& slice) {
  return *std::ranges::find(pins, LeaseId{slice.lease_id()},
                            [](const Pin& pin) { return pin.In().Id(); });
}

Result<std::vector<Pin>> PinSlices(const Session& session, const std::vector<TensorSlice>& slices) {
  std::vector<Pin> pins;
  pins.reserve(slices.size());
  for (const TensorSlice& wanted : slices) {
    Result<Pin> pin = PinSlice(session, *wanted.slice, wanted.access);
    if (pin) {
      pins.push_back(std::move(*pin));
      continue;
    }
    const std::string& tensor = *wanted.tensor;
    const bool writes = wanted.access == Access::kWrite;
    const auto overlaps = [&slice = *wanted.slice](const Pin& own) {
      return own.In().Id() == LeaseId{slice.lease_id()} &&
             own.Range().Overlaps({slice.offset(), slice.byte_size()});
    };
    if (writes && pin.error().reason() == v1::REASON_SLICE_BUSY &&
        std::ranges::any_of(pins, overlaps)) {
      return FailTensor(v1::REASON_INVALID_REQUEST, tensor,
                        "output {} overlaps another tensor of the same request", Quoted(tensor));
    }
    return FailTensor(pin.error().reason(), tensor, "{} {}: {}", writes ? "output" : "input",
                      Quoted(tensor), pin.error().message());
  }
  return pins;
}

}  // namespace tensorlease::daemon
