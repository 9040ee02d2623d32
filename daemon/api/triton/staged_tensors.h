// Passes the large inline tensors of one relayed request to Triton and back through staging memory
// (broker/lease/staging.h).
//
// Triton does not enforce the sizes that a model declares, and fails a request whose output does
// not fit its slice. So an output is staged only while it has always had its declared size.
//
// If the caller names no outputs, we name all that we know. For up to a second after a reload that
// bypassed the daemon, a response can therefore lack an output that the reload added.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "api/outputs.h"
#include "broker/api_limits.h"
#include "upstream/submission.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {

class StagedTensors {
 public:
  // Chooses the inputs of a request that conforms to its model. `original` is as in Submission.
  StagedTensors(const v1::InferRequest& request, const inference::ModelInferRequest& original) {
    constexpr uint64_t kLeastInputBytes = uint64_t{4} << 10;
    // Triton treats an input without raw contents differently if other inputs have them, so do not
    // stage such a request.
    if (InlineBytes(request.inputs()) <= kLargeMessageBytes ||
        std::ranges::count(request.inputs(), v1::Tensor::CONTENT_NOT_SET,
                           &v1::Tensor::content_case) > 0 ||
        std::ranges::any_of(original.inputs(),
                            &inference::ModelInferRequest::InferInputTensor::has_contents)) {
      return;
    }
    for (int index = 0; index < request.inputs_size(); ++index) {
      const uint64_t size = request.inputs(index).data().size();
      if (size >= kLeastInputBytes && original.inputs(index).parameters().empty()) {
        inputs_.emplace(index, Append(size));
      }
    }
    input_bytes_ = total_bytes_;
  }

  void ChooseOutputs(const v1::InferRequest& request, const inference::ModelInferRequest& original,
                     const Model& model, const Declarations& declarations) {
    for (const v1::TensorSpec& spec : model.info.outputs()) {
      const auto asked =
          std::ranges::find(request.outputs(), spec.name(), &v1::RequestedOutput::name);
      const auto index = static_cast<int>(asked - request.outputs().begin());
      const bool comes_inline =
          request.outputs().empty() || (asked != request.outputs().end() && !asked->has_slice() &&
                                        original.outputs(index).parameters().empty());
      const uint64_t size = DeclaredByteSize(request, model, spec).value_or(0);
      // Triton would refuse a reply that is too large for a message.
      if (comes_inline && declarations.WasKept(model, spec.name()) == true &&
          size > kLargeMessageBytes && Add(OutputBytes(), size) <= kMaxUpstreamBytes / 2) {
        outputs_.emplace(spec.name(), Append(size));
      }
    }
    names_outputs_ = request.outputs().empty() && !outputs_.empty();
  }

  // The inputs lie at the start of the region, and the outputs follow.
  uint64_t InputBytes() const { return input_bytes_; }
  uint64_t OutputBytes() const { return total_bytes_ - input_bytes_; }

  // Makes the request that is sent, and leaves `request` as it was. The pin must outlast the
  // copies.
  void PlaceIn(const Pin& pin, v1::InferRequest& request, const Model& model) {
    const uint64_t lease_id = Number(pin.In().Id());
    backing_ = &pin.Bytes();
    // The large inputs are set aside, so that they are not copied with the rest.
    std::map<int, std::string> set_aside;
    for (const auto& [index, range] : inputs_) {
      set_aside[index].swap(*request.mutable_inputs(index)->mutable_data());
    }
    to_send_ = request;
    for (const auto& [index, range] : inputs_) {
      set_aside[index].swap(*request.mutable_inputs(index)->mutable_data());
      *to_send_.mutable_inputs(index)->mutable_slice() = SliceOf(lease_id, range);
    }

    if (names_outputs_) {
      for (const v1::TensorSpec& spec : model.info.outputs()) {
        to_send_.add_outputs()->set_name(spec.name());
      }
    }
    for (v1::RequestedOutput& output : *to_send_.mutable_outputs()) {
      if (const auto staged = outputs_.find(output.name()); staged != outputs_.end()) {
        *output.mutable_slice() = SliceOf(lease_id, staged->second);
      }
    }
  }

  const v1::InferRequest& ToSend() const { return to_send_; }

  // Blocks.
  Result<> CopyIn(const v1::InferRequest& request) const {
    for (const auto& [index, range] : inputs_) {
      RETURN_IF_ERROR(backing_->Write(range.offset, request.inputs(index).data()));
    }
    // Zero the outputs, so that bytes which the model does not write cannot show an earlier
    // request's. The array is not const, because that would add its size to the executable.
    static std::array<char, size_t{256} << 10> zeros;
    for (uint64_t offset = input_bytes_; offset < total_bytes_; offset += zeros.size()) {
      const size_t size = std::min<uint64_t>(zeros.size(), total_bytes_ - offset);
      RETURN_IF_ERROR(backing_->Write(offset, {zeros.data(), size}));
    }
    return {};
  }

  // Makes the outputs inline. Fails with the name of one whose size cannot be told. Blocks.
  Result<> CopyOut(v1::InferResponse& response) const {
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
      RETURN_IF_ERROR(backing_->Read(staged->second.offset, *output.mutable_data()));
    }
    return {};
  }

  // Whether staging the outputs caused this error, so that an inline request would avoid it.
  bool Caused(const Error& error) const {
    // The model may have been reloaded without one of the outputs that were named.
    return (error.reason() == v1::REASON_OUTPUT_TOO_SMALL && outputs_.contains(error.tensor())) ||
           (error.reason() == v1::REASON_TENSOR_UNKNOWN && names_outputs_);
  }

 private:
  ByteRange Append(uint64_t size) {
    const ByteRange range = {.offset = total_bytes_, .size = size};
    total_bytes_ = RoundUp(range.End(), kHostAlignment);
    return range;
  }

  // Inputs by index, and outputs by name.
  std::map<int, ByteRange> inputs_;
  std::map<std::string, ByteRange> outputs_;
  uint64_t input_bytes_ = 0;
  uint64_t total_bytes_ = 0;
  // The caller named no outputs, so we name all of the model's.
  bool names_outputs_ = false;
  Backing* backing_ = nullptr;
  v1::InferRequest to_send_;
};

}  // namespace tensorlease::daemon
