#include "api/model_checks.h"

#include <algorithm>

#include "base/datatype.h"
#include "base/text.h"
#include "broker/arithmetic.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

Result<> CheckInputSize(const v1::Tensor& input, v1::DataType datatype) {
  std::optional<uint64_t> needed = FixedByteSize(datatype, ShapeOf(input));
  if (!needed && input.has_slice()) {
    return {};
  }
  if (!needed) {
    Result<uint64_t> measured = MeasureStrings(input, input.data());
    if (!measured) {
      return Forward(measured);
    }
    needed = *measured;
  }
  const uint64_t given = input.has_slice() ? input.slice().byte_size() : input.data().size();
  if (given == *needed || (input.has_slice() && given > *needed)) {
    return {};
  }
  return FailTensor(
      v1::REASON_TENSOR_MISMATCH, input.name(),
      fmt::format("input {}, {} of shape {}: expected {}, but its {} has {}", Quoted(input.name()),
                  DataTypeName(datatype), FormatShape(ShapeOf(input)),
                  *needed == kTooLarge ? "a size that overflows" : fmt::format("{} bytes", *needed),
                  input.has_slice() ? "slice" : "data", given));
}

Result<> CheckInput(const v1::Tensor& input, const Model& model, Model::Batch& batch) {
  auto spec = model.FindInput(input.name());
  if (!spec) {
    return Forward(spec);
  }
  const v1::DataType datatype = (*spec)->datatype();
  if (input.datatype() != v1::DATA_TYPE_UNSPECIFIED && input.datatype() != datatype) {
    return FailTensor(v1::REASON_TENSOR_MISMATCH, input.name(),
                      fmt::format("input {} of model {}: expected {}, got {}", Quoted(input.name()),
                                  Quoted(model.info.name()), DataTypeName(datatype),
                                  DataTypeName(input.datatype())));
  }
  RETURN_IF_ERROR(model.CheckShape(**spec, ShapeOf(input), batch));
  return model.padded_inputs.contains(input.name()) ? Result<>() : CheckInputSize(input, datatype);
}

Result<> CheckNothingMissing(const v1::InferRequest& request, const Model& model) {
  for (const v1::TensorSpec& spec : model.info.inputs()) {
    if (!spec.optional() &&
        std::ranges::count(request.inputs(), spec.name(), &v1::Tensor::name) == 0) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, spec.name(),
                        fmt::format("input {} of model {} is missing: expected {} of shape {}",
                                    Quoted(spec.name()), Quoted(model.info.name()),
                                    DataTypeName(spec.datatype()), FormatShape(ShapeOf(spec))));
    }
  }
  return {};
}

Result<> CheckKindOfCall(const v1::InferRequest& request, const Model& model, bool streaming) {
  const v1::ModelInfo& info = model.info;
  if (request.model_revision() != 0 && request.model_revision() != info.revision()) {
    return Fail(v1::REASON_MODEL_CHANGED,
                "model {} was reloaded, and its tensors changed: get a new description or layout",
                Quoted(info.name()));
  }
  if (request.split()) {
    RETURN_IF_ERROR(model.CheckMaySplit());
    if (streaming || request.has_sequence()) {
      return Fail(v1::REASON_INVALID_REQUEST, "a stream, or a step of a sequence, cannot be split");
    }
  }
  if (info.decoupled() && !streaming) {
    return Fail(v1::REASON_MODEL_DECOUPLED,
                "model {} is decoupled, so it may answer any number of times: call it as a stream",
                Quoted(info.name()));
  }
  if (streaming && (request.has_output_room() ||
                    std::ranges::any_of(request.outputs(), &v1::RequestedOutput::has_slice))) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "a stream's outputs take no slices: each response would overwrite the last");
  }
  if (info.stateful() && !request.has_sequence()) {
    return Fail(v1::REASON_SEQUENCE_NOT_STARTED,
                "model {} is stateful: send the request as a step of a sequence",
                Quoted(info.name()));
  }
  const bool wants_text = model.seen_ids == Model::SeenIds::kText;
  const bool wants_number = model.seen_ids == Model::SeenIds::kNumbers;
  if ((wants_text && request.sequence().has_id()) ||
      (wants_number && request.sequence().has_text_id())) {
    return Fail(v1::REASON_INVALID_REQUEST, "model {} takes sequence ids that are {}",
                Quoted(info.name()), wants_text ? "text" : "numbers");
  }
  return {};
}

}  // namespace

Result<> CheckAgainstModel(const v1::InferRequest& request, const Model& model, bool streaming) {
  RETURN_IF_ERROR(CheckKindOfCall(request, model, streaming));
  Model::Batch batch = {.may_split = request.split()};
  for (const v1::Tensor& input : request.inputs()) {
    RETURN_IF_ERROR(CheckInput(input, model, batch));
  }
  RETURN_IF_ERROR(CheckNothingMissing(request, model));
  for (const v1::RequestedOutput& output : request.outputs()) {
    RETURN_IF_ERROR(model.FindOutput(output.name()));
  }
  return CheckClassifications(request, model);
}

Result<> CheckClassifications(const v1::InferRequest& request, const Model& model) {
  for (const v1::RequestedOutput& output : request.outputs()) {
    if (output.classification() == 0) {
      continue;
    }
    // Triton would divide by the element size, which is 0 for BYTES, and crash.
    const auto spec = model.FindOutput(output.name());
    if (spec && (*spec)->datatype() == v1::DATA_TYPE_BYTES) {
      return FailTensor(
          v1::REASON_TENSOR_MISMATCH, output.name(),
          fmt::format("output {} is BYTES, so it has no top classes", Quoted(output.name())));
    }
  }
  return {};
}

void NormaliseRequest(v1::InferRequest& request, const Model& model) {
  for (v1::Tensor& input : *request.mutable_inputs()) {
    input.set_datatype(model.FindInput(input.name()).value()->datatype());
    const std::optional<uint64_t> size = FixedByteSize(input.datatype(), ShapeOf(input));
    if (size == 0) {
      input.set_data("");
    } else if (size && input.has_slice() && !model.padded_inputs.contains(input.name())) {
      input.mutable_slice()->set_byte_size(*size);
    }
  }
}

}  // namespace tensorlease::daemon
