#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

// A request's, Write's or Read's hold on one slice. Use it on the loop, except for `Bytes`.
class Pin {
 public:
  Pin(Pin&& other) noexcept = default;
  Pin& operator=(Pin&& other) = delete;
  ~Pin();

  Region& In() const { return *region_; }
  ByteRange Range() const { return held_->range; }
  bool Writes() const { return held_->access == Access::kWrite; }
  Backing& Bytes() const { return *region_->backing_; }

  // Records when the caller stops waiting for a request that the upstream still has.
  void SetAbandoned(TimePoint time) const { held_->abandoned = time; }
  // Records that the request went to an ensemble that may fail before all of its steps have ended.
  void SetSentToEnsemble() const { held_->for_ensemble = true; }
  // For borrowed memory: whether an abandoned request may still write this slice, or read bytes
  // that we would write.
  bool OverlapsAbandonedRequest() const;

 private:
  friend class Region;
  Pin(std::shared_ptr<Region> region, std::list<Region::Held>::iterator held)
      : region_(std::move(region)), held_(held) {}

  std::shared_ptr<Region> region_;
  std::list<Region::Held>::iterator held_;
};

using Pins = std::vector<Pin>;

// Where one tensor of a request lies. Both pointers lead into the request.
struct TensorSlice {
  const std::string* tensor;
  const v1::Slice* slice;
  Access access;
};

// Pins a slice of one of the session's leases.
Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access);
// Pins every slice of a request, or none.
Result<Pins> PinSlices(const Session& session, const std::vector<TensorSlice>& slices);

// Returns a pin in the same lease as the slice. There must be one.
const Pin& PinOf(const Pins& pins, const v1::Slice& slice);

}  // namespace tensorlease::daemon
