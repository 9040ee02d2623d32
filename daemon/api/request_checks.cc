// The checks that need neither a model nor any state.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <set>
#include <string_view>
#include <vector>

#include "api/checks.h"
#include "base/text.h"
#include "config/credentials.h"
#include "upstream/submission.h"

namespace tensorlease::daemon {
namespace {

// `what` names the list in the error, such as "inputs".
Result<> CheckListLength(std::string_view what, const auto& list) {
  if (list.size() > kMaxListLength) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "the request has {} {}; the limit is {}", list.size(),
                what, kMaxListLength);
  }
  return {};
}

Result<> CheckTensorNames(std::string_view what, const auto& tensors, auto name_of) {
  RETURN_IF_ERROR(CheckListLength(what, tensors));
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    names.emplace_back(std::invoke(name_of, tensor));
    RETURN_IF_ERROR(CheckName("a tensor's name", names.back()));
  }
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
    return FailTensor(v1::REASON_INVALID_REQUEST, std::string(*twice),
                      "the request names {} twice among its {}", Quoted(*twice), what);
  }
  return {};
}

Result<> CheckDimensions(const auto& tensor) {
  if (tensor.shape_size() > kMaxDimensions) {
    return FailTensor(v1::REASON_LIMIT_EXCEEDED, tensor.name(),
                      "tensor {} has {} dimensions; the limit is {}", Quoted(tensor.name()),
                      tensor.shape_size(), kMaxDimensions);
  }
  return {};
}

Result<> CheckParameters(const v1::InferRequest& request) {
  RETURN_IF_ERROR(CheckListLength("parameters", request.parameters()));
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
  if (!std::ranges::all_of(value, absl::ascii_isprint)) {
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

Result<> CheckPlacement(const v1::Placement& placement) {
  RETURN_IF_ERROR(CheckName("the device", placement.device()));
  const v1::MemoryKind kind = placement.memory();
  if (!v1::MemoryKind_IsValid(kind)) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} is not a kind of memory", static_cast<int>(kind));
  }
  if (IsOnHost(placement) && !placement.device().empty()) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "host memory is on no device: ask for CUDA memory, or leave out the device {}",
                Quoted(placement.device()));
  }
  return {};
}

}  // namespace

Result<> CheckModelName(const std::string& model, const std::string& version) {
  if (model.empty()) {
    return Fail(v1::REASON_INVALID_REQUEST, "the request names no model");
  }
  RETURN_IF_ERROR(CheckName("the model's name", model));
  constexpr size_t kMostDigits = std::numeric_limits<int64_t>::digits10;
  if (version.size() > kMostDigits || !std::ranges::all_of(version, absl::ascii_isdigit)) {
    return Fail(v1::REASON_INVALID_REQUEST, "a model's version is a number, not {}",
                Quoted(version));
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
  RETURN_IF_ERROR(CheckTensorNames("inputs", request.inputs(), &v1::Tensor::name));
  RETURN_IF_ERROR(CheckTensorNames("outputs", request.outputs(), &v1::RequestedOutput::name));
  for (const v1::Tensor& input : request.inputs()) {
    RETURN_IF_ERROR(CheckDimensions(input));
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
  RETURN_IF_ERROR(CheckListLength("inputs", request.inputs()));
  RETURN_IF_ERROR(CheckListLength("outputs", request.outputs()));
  // Triton would cut the name at a NUL, and run a different model from the one that we checked.
  RETURN_IF_ERROR(CheckName("the model's name", request.model()));
  return CheckSequenceStep(request);
}

Result<> CheckLayoutSpec(const v1::LayoutSpec& spec) {
  RETURN_IF_ERROR(CheckModelName(spec.model(), spec.version()));
  RETURN_IF_ERROR(CheckPlacement(spec.placement()));
  RETURN_IF_ERROR(CheckListLength("tensors", spec.tensors()));
  for (const v1::TensorBound& bound : spec.tensors()) {
    RETURN_IF_ERROR(CheckName("a tensor's name", bound.name()));
    RETURN_IF_ERROR(CheckDimensions(bound));
    RETURN_IF_ERROR(CheckPlacement(bound.placement()));
  }
  return CheckTensorNames("outputs", spec.outputs(), std::identity());
}

Result<> CheckLeaseRequest(const v1::LeaseRequest& request) {
  if (!request.has_layout() && request.byte_size() == 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "a lease needs a layout, or a size of at least 1 byte");
  }
  if (request.has_layout() && request.placement().ByteSizeLong() > 0) {
    return Fail(v1::REASON_INVALID_REQUEST, "give a layout's placement in the layout itself");
  }
  return request.has_layout() ? CheckLayoutSpec(request.layout())
                              : CheckPlacement(request.placement());
}

Result<> CheckHeaders(const v1::InferRequest& request, const UpstreamConfig& upstream) {
  if (request.headers().empty()) {
    return {};
  }
  // Triton's gRPC port accepts 8 KiB of headers, and counts this many extra bytes for each.
  constexpr size_t kOverhead = 32;
  size_t bytes = 0;
  for (const auto& [name, value] : request.headers()) {
    bytes += name.size() + value.size() + kOverhead;
  }
  if (bytes > kMaxHeaderBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "the headers take {} bytes; the limit is {}", bytes,
                kMaxHeaderBytes);
  }
  std::set<std::string> seen;
  for (const auto& [name, value] : AllHeaders(request)) {
    const auto refuse = [&name = name](const std::string& cause) {
      return Fail(v1::REASON_INVALID_REQUEST, "header {} cannot be sent: {}", Quoted(name), cause);
    };
    if (!ParseHeaderName(name)) {
      return refuse(
          "a name has only letters, digits, '-', '_' and '.', and is none that HTTP or gRPC use "
          "themselves");
    }
    if (upstream.headers.contains(name) || name == "triton_grpc_error") {
      return refuse("it is the daemon's own");
    }
    if (!std::ranges::all_of(value, absl::ascii_isprint)) {
      return refuse("its value must be one line of printable ASCII");
    }
    if (!seen.insert(name).second) {
      return refuse("it is given twice");
    }
  }
  return {};
}

Headers CallersHeaders(const v1::InferRequest& request) {
  Headers headers;
  for (const auto& [name, value] : request.headers()) {
    // HTTP strips the spaces around a value, so strip them for gRPC too.
    headers.emplace_back(absl::AsciiStrToLower(name), absl::StripAsciiWhitespace(value));
  }
  std::ranges::sort(headers);
  return headers;
}

Headers AllHeaders(const v1::InferRequest& request) {
  Headers headers = CallersHeaders(request);
  if (!request.traceparent().empty()) {
    headers.emplace_back("traceparent", request.traceparent());
  }
  if (!request.tracestate().empty()) {
    headers.emplace_back("tracestate", request.tracestate());
  }
  return headers;
}

}  // namespace tensorlease::daemon
