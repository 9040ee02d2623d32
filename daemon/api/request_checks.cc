#include "api/request_checks.h"

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "broker/api_limits.h"
#include "upstream/wire.h"

namespace tensorlease::daemon {
namespace {

std::vector<std::string_view> NamesOf(const auto& tensors) {
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    names.emplace_back(tensor.name());
  }
  return names;
}

Result<> CheckParameters(const v1::InferRequest& request) {
  RETURN_IF_ERROR(CheckListLength("parameters", static_cast<int>(request.parameters().size())));
  for (const auto& [name, parameter] : request.parameters()) {
    RETURN_IF_ERROR(CheckName("a parameter's name", name));
    if (IsReservedParameter(name)) {
      return Fail(v1::REASON_INVALID_REQUEST,
                  "parameter {} is reserved: use the request's own field, or another name",
                  Quoted(name));
    }
    if (parameter.value_case() == v1::Parameter::VALUE_NOT_SET) {
      return Fail(v1::REASON_INVALID_REQUEST, "parameter {} has no value", Quoted(name));
    }
    RETURN_IF_ERROR(CheckNoNul("parameter " + Quoted(name), parameter.string_value()));
  }
  return {};
}

// The trace context is sent upstream as headers, so it must be printable ASCII.
Result<> CheckTraceContext(std::string_view what, const std::string& value) {
  RETURN_IF_ERROR(CheckName(what, value));
  if (!std::ranges::all_of(value, [](char letter) { return letter >= ' ' && letter <= '~'; })) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} must be printable ASCII, not {}", what,
                Quoted(value));
  }
  return {};
}

Result<> CheckSequenceStep(const v1::InferRequest& request) {
  if (request.has_sequence()) {
    return CheckSequence(request.sequence());
  }
  if (request.sequence_start() || request.sequence_start_if_closed() || request.sequence_end()) {
    return Fail(v1::REASON_INVALID_REQUEST, "sequence_start and sequence_end need a sequence");
  }
  return {};
}

}  // namespace

Result<> CheckListLength(std::string_view what, int length) {
  if (length > kMaxListLength) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "the request has {} {}; the limit is {}", length, what,
                kMaxListLength);
  }
  return {};
}

Result<> CheckTensorNames(std::string_view what, std::vector<std::string_view> names) {
  RETURN_IF_ERROR(CheckListLength(what, static_cast<int>(names.size())));
  for (const std::string_view name : names) {
    RETURN_IF_ERROR(CheckName("a tensor's name", name));
  }
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
    return FailTensor(v1::REASON_INVALID_REQUEST, std::string(*twice),
                      "the request names {} twice among its {}", Quoted(*twice), what);
  }
  return {};
}

Result<> CheckModelName(const std::string& model, const std::string& version) {
  if (model.empty()) {
    return Fail(v1::REASON_INVALID_REQUEST, "the request names no model");
  }
  RETURN_IF_ERROR(CheckName("the model's name", model));
  constexpr size_t kMostDigits = std::numeric_limits<int64_t>::digits10;
  if (version.size() > kMostDigits ||
      version.find_first_not_of("0123456789") != std::string::npos) {
    return Fail(v1::REASON_INVALID_REQUEST, "a model's version is a number, not {}",
                Quoted(version));
  }
  return {};
}

Result<> CheckDimensions(const std::string& tensor, Shape shape) {
  if (shape.size() > kMaxDimensions) {
    return FailTensor(v1::REASON_LIMIT_EXCEEDED, tensor,
                      "tensor {} has {} dimensions; the limit is {}", Quoted(tensor), shape.size(),
                      kMaxDimensions);
  }
  return {};
}

Result<> CheckSequence(const v1::Sequence& sequence) {
  if (sequence.key_case() == v1::Sequence::KEY_NOT_SET) {
    return Fail(v1::REASON_INVALID_REQUEST, "a sequence needs an id, a text_id or a handle");
  }
  if (sequence.has_id() && sequence.id() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a sequence id is from 1 to {}, not 0",
                std::numeric_limits<uint64_t>::max());
  }
  if (sequence.has_text_id() &&
      (sequence.text_id().empty() || sequence.text_id().size() > kMaxSequenceIdBytes)) {
    return Fail(v1::REASON_INVALID_REQUEST, "a sequence id is 1 to {} bytes of text, not {}",
                kMaxSequenceIdBytes, sequence.text_id().size());
  }
  if (sequence.has_handle() && sequence.shared()) {
    return Fail(v1::REASON_INVALID_REQUEST, "a shared sequence needs an id of the caller's");
  }
  return CheckName("the sequence id", sequence.text_id());
}

Result<> CheckRequest(const v1::InferRequest& request) {
  RETURN_IF_ERROR(CheckModelName(request.model(), request.version()));
  RETURN_IF_ERROR(CheckName("the request's id", request.id()));
  RETURN_IF_ERROR(CheckTensorNames("inputs", NamesOf(request.inputs())));
  RETURN_IF_ERROR(CheckTensorNames("outputs", NamesOf(request.outputs())));
  for (const v1::Tensor& input : request.inputs()) {
    RETURN_IF_ERROR(CheckDimensions(input.name(), ShapeOf(input)));
  }
  for (const v1::RequestedOutput& output : request.outputs()) {
    if (output.has_slice() && output.classification() > 0) {
      return FailTensor(v1::REASON_INVALID_REQUEST, output.name(),
                        "output {}: a classification comes inline, and takes no slice",
                        Quoted(output.name()));
    }
  }
  RETURN_IF_ERROR(CheckParameters(request));
  RETURN_IF_ERROR(CheckTraceContext("traceparent", request.traceparent()));
  RETURN_IF_ERROR(CheckTraceContext("tracestate", request.tracestate()));
  return CheckSequenceStep(request);
}

Result<> CheckRelayedRequest(const v1::InferRequest& request) {
  RETURN_IF_ERROR(CheckListLength("inputs", request.inputs_size()));
  RETURN_IF_ERROR(CheckListLength("outputs", request.outputs_size()));
  // Triton would cut the name at a NUL, and run a different model from the one that we checked.
  RETURN_IF_ERROR(CheckName("the model's name", request.model()));
  return CheckSequenceStep(request);
}

}  // namespace tensorlease::daemon
