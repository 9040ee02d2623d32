#include "api/triton/staged_tensors.h"

#include <algorithm>
#include <array>

#include "api/outputs.h"
#include "broker/api_limits.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

ByteRange Append(uint64_t size, uint64_t& total) {
  const ByteRange range = {.offset = total, .size = size};
  total = RoundUp(range.End(), kHostAlignment);
  return range;
}

void PointAt(const Region& region, ByteRange range, v1::Slice& slice) {
  slice.set_lease_id(Number(region.Id()));
  slice.set_offset(range.offset);
  slice.set_byte_size(range.size);
}

Result<> WriteZeros(Backing& backing, ByteRange range) {
  // Never written. It is not const, because that would add its size to the executable.
  static std::array<char, size_t{256} << 10> zeros;
  for (uint64_t offset = range.offset; offset < range.End(); offset += zeros.size()) {
    const size_t size = std::min<uint64_t>(zeros.size(), range.End() - offset);
    RETURN_IF_ERROR(backing.Write(offset, {zeros.data(), size}));
  }
  return {};
}

}  // namespace

void StagedTensors::ChooseInputs(const v1::InferRequest& request,
                                 const inference::ModelInferRequest& original) {
  constexpr uint64_t kLeastInputBytes = uint64_t{4} << 10;
  // Triton treats an input without raw contents differently if other inputs have them, so do not
  // stage such a request.
  for (int index = 0; index < request.inputs_size(); ++index) {
    if (request.inputs(index).content_case() == v1::Tensor::CONTENT_NOT_SET ||
        original.inputs(index).has_contents()) {
      return;
    }
  }
  if (InlineBytes(request.inputs()) <= kLargeMessageBytes) {
    return;
  }
  for (int index = 0; index < request.inputs_size(); ++index) {
    const uint64_t size = request.inputs(index).data().size();
    if (size >= kLeastInputBytes && original.inputs(index).parameters().empty()) {
      inputs_.emplace(index, Append(size, input_bytes_));
    }
  }
}

void StagedTensors::ChooseOutputs(const v1::InferRequest& request,
                                  const inference::ModelInferRequest& original, const Model& model,
                                  const Declarations& declarations) {
  for (const v1::TensorSpec& spec : model.info.outputs()) {
    const auto asked =
        std::ranges::find(request.outputs(), spec.name(), &v1::RequestedOutput::name);
    const auto index = static_cast<int>(asked - request.outputs().begin());
    const bool comes_inline =
        request.outputs().empty() || (asked != request.outputs().end() && !asked->has_slice() &&
                                      original.outputs(index).parameters().empty());
    if (!comes_inline || declarations.WasKept(model, spec.name()) != true) {
      continue;
    }
    const uint64_t size = DeclaredByteSize(request, model, spec).value_or(0);
    // Triton would refuse a reply that is too large for a message.
    if (size > kLargeMessageBytes && Add(output_bytes_, size) <= kMaxUpstreamBytes / 2) {
      outputs_.emplace(spec.name(), Append(size, output_bytes_));
    }
  }
  names_outputs_ = request.outputs().empty() && !outputs_.empty();
}

void StagedTensors::PlaceIn(const Pin& pin, v1::InferRequest& request, const Model& model) {
  backing_ = &pin.Bytes();
  // The large inputs are set aside, so that they are not copied with the rest.
  std::map<int, std::string> set_aside;
  for (const auto& [index, range] : inputs_) {
    set_aside[index].swap(*request.mutable_inputs(index)->mutable_data());
  }
  to_send_ = request;
  for (const auto& [index, range] : inputs_) {
    set_aside[index].swap(*request.mutable_inputs(index)->mutable_data());
    PointAt(pin.In(), range, *to_send_.mutable_inputs(index)->mutable_slice());
  }

  if (names_outputs_) {
    for (const v1::TensorSpec& spec : model.info.outputs()) {
      to_send_.add_outputs()->set_name(spec.name());
    }
  }
  for (v1::RequestedOutput& output : *to_send_.mutable_outputs()) {
    if (const auto staged = outputs_.find(output.name()); staged != outputs_.end()) {
      const ByteRange range = {input_bytes_ + staged->second.offset, staged->second.size};
      PointAt(pin.In(), range, *output.mutable_slice());
    }
  }
}

Result<> StagedTensors::CopyIn(const v1::InferRequest& request) const {
  for (const auto& [index, range] : inputs_) {
    RETURN_IF_ERROR(backing_->Write(range.offset, request.inputs(index).data()));
  }
  // Zero the outputs, so that bytes which the model does not write cannot show an earlier
  // request's.
  return WriteZeros(*backing_, {.offset = input_bytes_, .size = output_bytes_});
}

Result<> StagedTensors::CopyOut(v1::InferResponse& response) const {
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const auto staged = outputs_.find(output.name());
    if (staged == outputs_.end() || !output.data().empty()) {
      continue;
    }
    const uint64_t size = FixedByteSize(output.datatype(), ShapeOf(output)).value_or(kTooLarge);
    if (size > staged->second.size) {
      return OutputTooSmall(output.name(), size, staged->second.size);
    }
    output.mutable_data()->resize(size);
    RETURN_IF_ERROR(backing_->Read(input_bytes_ + staged->second.offset, *output.mutable_data()));
  }
  return {};
}

bool StagedTensors::Caused(const Error& error) const {
  // The model may have been reloaded without one of the outputs that were named.
  return (error.reason() == v1::REASON_OUTPUT_TOO_SMALL && outputs_.contains(error.tensor())) ||
         (error.reason() == v1::REASON_TENSOR_UNKNOWN && names_outputs_);
}

}  // namespace tensorlease::daemon
