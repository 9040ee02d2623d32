// The checks of a request against its model.
#include <algorithm>

#include "api/checks.h"
#include "base/datatype.h"
#include "base/text.h"
#include "broker/api_limits.h"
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
    ASSIGN_OR_RETURN(measured, MeasureStrings(input, input.data()));
    needed = measured;
  }
  const uint64_t given = BytesOf(input);
  if (given == *needed || (input.has_slice() && given > *needed)) {
    return {};
  }
  return FailTensor(
      v1::REASON_TENSOR_MISMATCH, input.name(),
      "input {}, {} of shape {}: expected {}, but its {} has {}", Quoted(input.name()),
      DataTypeName(datatype), FormatShape(ShapeOf(input)),
      *needed == kTooLarge ? "a size that overflows" : fmt::format("{} bytes", *needed),
      input.has_slice() ? "slice" : "data", given);
}

Result<> CheckInput(const v1::Tensor& input, const Model& model, BatchRows& batch) {
  ASSIGN_OR_RETURN(spec, model.FindInput(input.name()));
  const v1::DataType datatype = spec->datatype();
  if (input.datatype() != v1::DATA_TYPE_UNSPECIFIED && input.datatype() != datatype) {
    return FailTensor(v1::REASON_TENSOR_MISMATCH, input.name(),
                      "input {} of model {}: expected {}, got {}", Quoted(input.name()),
                      Quoted(model.info.name()), DataTypeName(datatype),
                      DataTypeName(input.datatype()));
  }
  RETURN_IF_ERROR(CheckShape(model, *spec, ShapeOf(input), batch));
  return model.padded_inputs.contains(input.name()) ? Result<>() : CheckInputSize(input, datatype);
}

Result<> CheckKindOfCall(const v1::InferRequest& request, const Model& model, bool streaming) {
  const v1::ModelInfo& info = model.info;
  if (request.model_revision() != 0 && request.model_revision() != info.revision()) {
    return Fail(v1::REASON_MODEL_CHANGED,
                "model {} was reloaded, and its tensors changed: get a new description or layout",
                Quoted(info.name()));
  }
  if (request.split()) {
    RETURN_IF_ERROR(CheckMaySplit(model));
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
  if (model.HasSequenceBatcher() && !request.has_sequence()) {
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

Result<> CheckShape(const Model& model, const v1::TensorSpec& spec, Shape shape, BatchRows& batch) {
  const v1::ModelInfo& info = model.info;
  const auto mismatch = [&](const std::string& expected, const char* advice = "") {
    return FailTensor(v1::REASON_TENSOR_MISMATCH, spec.name(),
                      "tensor {} of model {}: expected {}, got shape {}{}", Quoted(spec.name()),
                      Quoted(info.name()), expected, FormatShape(shape), advice);
  };
  const auto fits = [](int64_t declared, int64_t given) {
    return given >= 0 && (declared < 0 || declared == given);
  };
  if (!std::ranges::equal(ShapeOf(spec), shape, fits)) {
    return mismatch("shape " + FormatShape(ShapeOf(spec)));
  }
  if (!model.IsBatched(spec)) {
    return {};
  }
  const int64_t largest = model.HasSequenceBatcher() ? 1 : info.max_batch_size();
  const int64_t rows = shape.front();
  if (!batch.may_split && (rows < 1 || rows > largest)) {
    return mismatch(largest == 1 ? "a batch of 1" : fmt::format("a batch of 1 to {}", largest),
                    CheckMaySplit(model)
                        ? ". If the rows are independent, the option split takes any number"
                        : "");
  }
  if (rows > largest * kMaxBatches) {
    return FailTensor(v1::REASON_LIMIT_EXCEEDED, spec.name(),
                      "tensor {} has {} rows; the limit is {} batches of {}", Quoted(spec.name()),
                      rows, kMaxBatches, largest);
  }
  if (batch.rows.value_or(rows) != rows) {
    return mismatch(fmt::format("a batch of {} like the other tensors", batch.rows.value_or(rows)));
  }
  batch.rows = rows;
  return {};
}

Result<> CheckMaySplit(const Model& model) {
  const v1::ModelInfo& info = model.info;
  const auto refuse = [&](const char* cause) {
    return Fail(v1::REASON_INVALID_REQUEST, "a request to model {} cannot be split, since {}",
                Quoted(info.name()), cause);
  };
  if (model.HasSequenceBatcher()) {
    return refuse("it is stateful, so each request is one step");
  }
  if (info.decoupled()) {
    return refuse("it is decoupled, so its responses cannot be matched to rows");
  }
  const auto has_shape_tensor = [](const auto& specs) {
    return std::ranges::any_of(specs, &v1::TensorSpec::is_shape_tensor);
  };
  if (has_shape_tensor(info.inputs()) || has_shape_tensor(info.outputs()) ||
      !model.padded_inputs.empty()) {
    return refuse("it has a shape tensor or a padded input, which is not a list of rows");
  }
  return {};
}

bool IsSplit(const v1::InferRequest& request, const Model& model) {
  if (!request.split() || model.info.max_batch_size() == 0 || request.inputs().empty()) {
    return false;
  }
  const int64_t rows = request.inputs(0).shape(0);
  return rows == 0 || rows > model.info.max_batch_size();
}

Result<> CheckAgainstModel(const v1::InferRequest& request, const Model& model, bool streaming) {
  RETURN_IF_ERROR(CheckKindOfCall(request, model, streaming));
  BatchRows batch = {.may_split = request.split()};
  for (const v1::Tensor& input : request.inputs()) {
    RETURN_IF_ERROR(CheckInput(input, model, batch));
  }
  for (const v1::TensorSpec& spec : model.info.inputs()) {
    if (!spec.optional() &&
        std::ranges::count(request.inputs(), spec.name(), &v1::Tensor::name) == 0) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, spec.name(),
                        "input {} of model {} is missing: expected {} of shape {}",
                        Quoted(spec.name()), Quoted(model.info.name()),
                        DataTypeName(spec.datatype()), FormatShape(ShapeOf(spec)));
    }
  }
  for (const v1::RequestedOutput& output : request.outputs()) {
    RETURN_IF_ERROR(model.FindOutput(output.name()));
  }
  return CheckClassifications(request, model);
}

Result<> CheckClassifications(const v1::InferRequest& request, const Model& model) {
  for (const v1::RequestedOutput& output : request.outputs()) {
    // Triton would divide by the element size, which is 0 for BYTES, and crash.
    const auto is_bytes = [&](const v1::TensorSpec& spec) {
      return spec.name() == output.name() && spec.datatype() == v1::DATA_TYPE_BYTES;
    };
    if (output.classification() > 0 && std::ranges::any_of(model.info.outputs(), is_bytes)) {
      return FailTensor(v1::REASON_TENSOR_MISMATCH, output.name(),
                        "output {} is BYTES, so it has no top classes", Quoted(output.name()));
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
