#include "api/copying.h"

#include <algorithm>

#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/model.h"

namespace tensorlease::daemon {

Copying::Copying(const std::vector<Pin>& pins, CopyTotals& totals) : totals_(totals) {
  for (const Pin& pin : pins) {
    if (!pin.In().IsCopied()) {
      continue;
    }
    backings_.emplace(pin.In().Id(), &pin.Bytes());
    if (workers_ == nullptr || !pin.In().OnHost()) {
      workers_ = &pin.In().Workers();
    }
  }
}

Backing* Copying::BackingOf(const auto& tensor) const {
  const auto found = backings_.find(LeaseId{tensor.slice().lease_id()});
  return found == backings_.end() ? nullptr : found->second;
}

bool Copying::HasAnOutputOf(const v1::InferRequest& request) const {
  return std::ranges::any_of(request.outputs(),
                             [this](const auto& output) { return BackingOf(output) != nullptr; });
}

Result<> Copying::Reserve(const v1::InferRequest& request) {
  Account& under_way = totals_.under_way;
  constexpr uint64_t kMostUnderWay = uint64_t{4} << 30;
  uint64_t total = request.ByteSizeLong();
  for (const v1::Tensor& input : request.inputs()) {
    total = Add(total, BackingOf(input) != nullptr ? input.slice().byte_size() : 0);
  }
  if (total > kMaxUpstreamBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "Triton cannot share memory, and inputs of {} are more than it takes inline",
                FormatBytes(total));
  }
  if (under_way.Used() + total > kMostUnderWay) {
    return Fail(v1::REASON_OVERLOADED,
                "Triton cannot share memory, and the daemon is copying {} of at most {} already",
                FormatBytes(under_way.Used()), FormatBytes(kMostUnderWay));
  }
  reserved_ = Charge(under_way, total);
  return {};
}

Result<> Copying::CopyIn(const v1::InferRequest& request) {
  to_send_ = request;
  for (v1::Tensor& input : *to_send_.mutable_inputs()) {
    if (const Backing* backing = BackingOf(input)) {
      std::string data(input.slice().byte_size(), '\0');
      RETURN_IF_ERROR(backing->Read(input.slice().offset(), data));
      totals_.copied_bytes += data.size();
      input.set_data(std::move(data));
    }
  }
  for (v1::RequestedOutput& output : *to_send_.mutable_outputs()) {
    if (BackingOf(output) != nullptr) {
      output.clear_slice();
    }
  }
  return {};
}

Result<> Copying::CopyOut(const v1::InferRequest& request, v1::InferResponse& response) {
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const auto asked =
        std::ranges::find(request.outputs(), output.name(), &v1::RequestedOutput::name);
    Backing* backing = asked != request.outputs().end() ? BackingOf(*asked) : nullptr;
    if (backing == nullptr) {
      continue;
    }
    const std::string data = std::exchange(*output.mutable_data(), {});
    if (data.size() > asked->slice().byte_size()) {
      return OutputTooSmall(output.name(), data.size(), asked->slice().byte_size());
    }
    RETURN_IF_ERROR(backing->Write(asked->slice().offset(), data));
    totals_.copied_bytes += data.size();
  }
  return {};
}

}  // namespace tensorlease::daemon
