#include "broker/request/pinning.h"

#include <algorithm>

#include "base/text.h"

namespace tensorlease::daemon {

Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access) {
  return session.FindLease(slice.lease_id()).and_then([&](const std::shared_ptr<Region>& region) {
    return region->Hold(slice, access);
  });
}

const Pin& PinOf(const std::vector<Pin>& pins, const v1::Slice& slice) {
  return *std::ranges::find(pins, LeaseId{slice.lease_id()},
                            [](const Pin& pin) { return pin.In().Id(); });
}

Result<std::vector<Pin>> PinSlices(const Session& session, const std::vector<Job::Slice>& slices) {
  std::vector<Pin> pins;
  pins.reserve(slices.size());
  for (const Job::Slice& wanted : slices) {
    Result<Pin> pin = PinSlice(session, *wanted.slice, wanted.access);
    if (pin) {
      pins.push_back(std::move(*pin));
      continue;
    }
    const std::string& tensor = *wanted.tensor;
    const bool writes = wanted.access == Access::kWrite;
    const auto overlaps = [&](const Pin& own) { return own.Overlaps(*wanted.slice); };
    if (writes && pin.error().reason() == v1::REASON_SLICE_BUSY &&
        std::ranges::any_of(pins, overlaps)) {
      return FailTensor(
          v1::REASON_INVALID_REQUEST, tensor,
          fmt::format("output {} overlaps another tensor of the same request", Quoted(tensor)));
    }
    return FailTensor(pin.error().reason(), tensor,
                      fmt::format("{} {}: {}", writes ? "output" : "input", Quoted(tensor),
                                  pin.error().message()));
  }
  return pins;
}

}  // namespace tensorlease::daemon
