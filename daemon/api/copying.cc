#include "api/copying.h"

#include "base/text.h"

namespace tensorlease::daemon {

const Pin* Copying::PinIfCopied(const auto& tensor) const {
  const auto& registered = broker_request_.GetDispatch().region_names;
  return tensor.has_slice() && !registered.contains(LeaseId{tensor.slice().lease_id()})
             ? &PinOf(broker_request_.GetPins(), tensor.slice())
             : nullptr;
}

Result<Transfers> Copying::CopyIn(const Pin& in_copied_region) {
  Transfers transfers;
  // The request may have large inline tensors too, so a worker makes its copy.
  transfers.Add(in_copied_region, [this](Backing& /*unused*/) {
    to_send_ = request_;
    for (v1::RequestedOutput& output : *to_send_.mutable_outputs()) {
      if (PinIfCopied(output) != nullptr) {
        output.clear_slice();
      }
    }
    return Result<>();
  });
  uint64_t total = request_.ByteSizeLong();
  for (int index = 0; index < request_.inputs_size(); ++index) {
    if (const Pin* pin = PinIfCopied(request_.inputs(index))) {
      const uint64_t size = request_.inputs(index).slice().byte_size();
      total = Add(total, size);
      transfers.Add(*pin, [this, index, size](const Backing& backing) {
        context_.copied_bytes += size;
        return BringInline(*to_send_.mutable_inputs(index), backing);
      });
    }
  }
  Account& under_way = context_.copying;
  constexpr uint64_t kMostUnderWay = uint64_t{4} << 30;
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
  return transfers;
}

Transfers Copying::CopyOut(v1::InferResponse& response) {
  Transfers transfers;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const v1::RequestedOutput& asked = Requested(request_, output.name());
    if (const Pin* pin = PinIfCopied(asked)) {
      transfers.Add(*pin, [this, &output, &slice = asked.slice()](Backing& backing) -> Result<> {
        const std::string data = std::exchange(*output.mutable_data(), {});
        if (data.size() > slice.byte_size()) {
          return OutputTooSmall(output.name(), data.size(), slice.byte_size());
        }
        context_.copied_bytes += data.size();
        return backing.Write(slice.offset(), data);
      });
    }
  }
  return transfers;
}

}  // namespace tensorlease::daemon
