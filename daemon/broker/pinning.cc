#include "broker/pinning.h"

#include <algorithm>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

Result<> PinTensors(const Session& session, const auto& tensors, Access access,
                    std::vector<Pin>& pins) {
  for (const auto& tensor : tensors) {
    if (!tensor.has_slice()) {
      continue;
    }
    Result<Pin> pin = PinSlice(session, tensor.slice(), access);
    const auto overlaps = [&](const Pin& own) { return own.Overlaps(tensor.slice()); };
    if (!pin && access == Access::kWrite && pin.error().reason() == v1::REASON_SLICE_BUSY &&
        std::ranges::any_of(pins, overlaps)) {
      return FailTensor(v1::REASON_INVALID_REQUEST, tensor.name(),
                        fmt::format("output {} overlaps another tensor of the same request",
                                    Quoted(tensor.name())));
    }
    if (!pin) {
      return FailTensor(pin.error().reason(), tensor.name(),
                        fmt::format("{} {}: {}", access == Access::kRead ? "input" : "output",
                                    Quoted(tensor.name()), pin.error().message()));
    }
    pins.push_back(std::move(*pin));
  }
  return {};
}

}  // namespace

Result<Pin> PinSlice(const Session& session, const v1::Slice& slice, Access access) {
  return session.FindLease(slice.lease_id()).and_then([&](const std::shared_ptr<Region>& region) {
    return region->Hold(slice, access);
  });
}

Result<std::vector<Pin>> PinSlices(const Session& session, const v1::InferRequest& request) {
  std::vector<Pin> pins;
  pins.reserve(request.inputs_size() + request.outputs_size());
  RETURN_IF_ERROR(PinTensors(session, request.inputs(), Access::kRead, pins));
  RETURN_IF_ERROR(PinTensors(session, request.outputs(), Access::kWrite, pins));
  return pins;
}

}  // namespace tensorlease::daemon
