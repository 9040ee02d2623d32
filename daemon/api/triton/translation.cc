// Parses a request in Triton's API, and translates it into a native one.
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "api/checks.h"
#include "api/transport/session_anchor.h"
#include "api/triton/triton_api.h"
#include "base/datatype.h"
#include "broker/api_limits.h"
#include "broker/client_memory/client_regions.h"

namespace tensorlease::daemon {
namespace {

using inference::InferParameter;
using inference::ModelInferRequest;
using Parameters = google::protobuf::Map<std::string, InferParameter>;

constexpr int kContentsField = ModelInferRequest::kRawInputContentsFieldNumber;
constexpr const char* kRegion = "shared_memory_region";
constexpr const char* kOffset = "shared_memory_offset";
constexpr const char* kByteSize = "shared_memory_byte_size";

const InferParameter* Find(const Parameters& parameters, const char* name) {
  const auto found = parameters.find(name);
  return found == parameters.end() ? nullptr : &found->second;
}

bool SaysNothingMore(const auto& message) {
  return message.parameters().empty() && message.GetReflection()->GetUnknownFields(message).empty();
}

// Removes a tensor's shared-memory parameters, and returns them as a slice. Triton makes the same
// checks, but a request that names a region must not reach it untranslated.
InTritonsTerms<v1::Slice> TakeSlice(Parameters& parameters, const std::string& tensor,
                                    const Session& session, RelayedRequest& relayed) {
  for (const char* name : {kRegion, kOffset, kByteSize}) {
    const InferParameter* value = Find(parameters, name);
    const bool is_text = std::string_view(name) == kRegion;
    if (value != nullptr && !(is_text ? value->has_string_param() : value->has_int64_param())) {
      return Refuse(grpc::INVALID_ARGUMENT,
                    "invalid value type for '{}' parameter for tensor '{}', expected {}.", name,
                    tensor, is_text ? "string_param" : "int64_param");
    }
  }
  if (!parameters.contains(kByteSize)) {
    return Refuse(grpc::INVALID_ARGUMENT,
                  "'{}' must be specified along with '{}' parameter for tensor '{}'", kByteSize,
                  kRegion, tensor);
  }
  const std::string name = parameters[kRegion].string_param();
  const ByteRange range = {.offset = static_cast<uint64_t>(parameters[kOffset].int64_param()),
                           .size = static_cast<uint64_t>(parameters[kByteSize].int64_param())};
  for (const char* taken : {kRegion, kOffset, kByteSize}) {
    parameters.erase(taken);
  }

  const saved::Alias* alias = FindAlias(session, name);
  if (alias == nullptr) {
    const std::string cause = WhyAliasIsLost(session, name);
    return Refuse(grpc::NOT_FOUND, "Unable to find shared memory region: '{}'{}{}", name,
                  cause.empty() ? "" : ": ", cause);
  }
  if (range.End() > alias->byte_size()) {
    return Refuse(grpc::INVALID_ARGUMENT, "Invalid offset{} for shared memory region: '{}'",
                  range.offset >= alias->byte_size() ? "" : " + byte size", name);
  }
  relayed.region_names.emplace(alias->lease_id(), name);
  return SliceOf(alias->lease_id(), {alias->offset() + range.offset, range.size});
}

InTritonsTerms<> TakeInputs(const Session& session, RelayedRequest& relayed) {
  auto& contents = *relayed.original.mutable_raw_input_contents();
  auto raw = contents.begin();
  for (auto& tensor : *relayed.original.mutable_inputs()) {
    v1::Tensor& input = *relayed.native.add_inputs();
    input.set_name(tensor.name());
    input.set_datatype(DataTypeFromName(tensor.datatype()));
    *input.mutable_shape() = tensor.shape();
    if (!tensor.parameters().contains(kRegion)) {
      if (raw != contents.end()) {
        input.set_data(std::move(*raw++));
      }
    } else if (tensor.has_contents()) {
      return Refuse(grpc::INVALID_ARGUMENT,
                    "unexpected 'content' provided when using shared memory for input "
                    "tensor '{}' for model '{}'",
                    tensor.name(), relayed.original.model_name());
    } else {
      ASSIGN_OR_RETURN(slice,
                       TakeSlice(*tensor.mutable_parameters(), tensor.name(), session, relayed));
      if (slice.byte_size() == 0) {
        input.set_data("");  // Older Tritons refuse an empty slice.
      } else {
        *input.mutable_slice() = std::move(slice);
      }
    }
    relayed.is_plain &= SaysNothingMore(tensor) && !tensor.has_contents() &&
                        input.datatype() != v1::DATA_TYPE_UNSPECIFIED &&
                        input.content_case() != v1::Tensor::CONTENT_NOT_SET;
  }
  contents.DeleteSubrange(0, contents.size());
  return {};
}

InTritonsTerms<> TakeOutputs(const Session& session, RelayedRequest& relayed) {
  for (auto& tensor : *relayed.original.mutable_outputs()) {
    v1::RequestedOutput& output = *relayed.native.add_outputs();
    output.set_name(tensor.name());
    if (const InferParameter* classes = Find(tensor.parameters(), "classification")) {
      output.set_classification(classes->int64_param() > 0 ? 1 : 0);
    }
    if (tensor.parameters().contains(kRegion)) {
      if (output.classification() > 0) {
        return Refuse(grpc::INVALID_ARGUMENT,
                      "output can't set both 'shared_memory_region' and 'classification'");
      }
      ASSIGN_OR_RETURN(slice,
                       TakeSlice(*tensor.mutable_parameters(), tensor.name(), session, relayed));
      *output.mutable_slice() = std::move(slice);
    }
    relayed.is_plain &= SaysNothingMore(tensor);
  }
  return {};
}

// Moves the sequence parameters to `request`. Invalid or empty ones stay, for Triton to handle.
void TakeSequence(Parameters& parameters, v1::InferRequest& request) {
  const InferParameter* id = Find(parameters, "sequence_id");
  const InferParameter* start = Find(parameters, "sequence_start");
  const InferParameter* end = Find(parameters, "sequence_end");
  const auto is_flag = [](const InferParameter* flag) { return !flag || flag->has_bool_param(); };
  if (id == nullptr || !is_flag(start) || !is_flag(end)) {
    return;
  }
  // Leave an overlong id for Triton to refuse. Measure it as Triton does, up to the first NUL, or a
  // long id could pass there as another client's.
  const std::string& text = id->string_param();
  const bool is_too_long = std::strlen(text.c_str()) > kMaxSequenceIdBytes;
  if (id->int64_param() != 0) {
    request.mutable_sequence()->set_id(id->int64_param());
  } else if (!text.empty() && !is_too_long) {
    request.mutable_sequence()->set_text_id(text);
  } else {
    return;
  }
  request.set_sequence_start(start != nullptr && start->bool_param());
  request.set_sequence_end(end != nullptr && end->bool_param());
  for (const char* taken : {"sequence_id", "sequence_start", "sequence_end"}) {
    parameters.erase(taken);
  }
}

// Normalises a version as Triton does, by reading only its leading number. Otherwise each spelling
// would get its own entry in the catalogue.
std::string AsTritonReads(const std::string& version) {
  char* end = nullptr;
  errno = 0;
  const int64_t number = std::strtoll(version.c_str(), &end, 10);
  return end != version.c_str() && errno == 0 && number >= 0 ? std::to_string(number) : version;
}

InTritonsTerms<> FillInNative(const Session& session, RelayedRequest& relayed) {
  if (relayed.original_bytes > kMaxUpstreamBytes) {
    return Refuse(grpc::RESOURCE_EXHAUSTED, "a request may have at most {} bytes",
                  kMaxUpstreamBytes);
  }
  ModelInferRequest& original = relayed.original;
  v1::InferRequest& native = relayed.native;
  native.set_session(session.token);
  native.set_model(original.model_name());
  native.set_version(AsTritonReads(original.model_version()));
  native.set_id(original.id());
  if (const InferParameter* priority = Find(original.parameters(), "priority")) {
    native.set_priority(std::max<uint64_t>(priority->int64_param(), priority->uint64_param()));
  }
  TakeSequence(*original.mutable_parameters(), native);
  relayed.is_plain = SaysNothingMore(original);
  RETURN_IF_ERROR(TakeInputs(session, relayed));
  RETURN_IF_ERROR(TakeOutputs(session, relayed));
  const Result<> checked = CheckRelayedRequest(native);
  return checked ? InTritonsTerms<>() : Refuse(checked.error());
}

// A serialised request. If one tensor is most of it, that tensor keeps the buffer and only the rest
// is parsed, since new pages for the tensor would cost far more than moving its bytes does.
struct RequestBytes {
  // Leaves an empty tensor in its place.
  void SetLargestTensorAside() {
    using Wire = google::protobuf::internal::WireFormatLite;
    constexpr uint32_t kRawContents =
        Wire::MakeTag(kContentsField, Wire::WIRETYPE_LENGTH_DELIMITED);
    if (rest.size() <= kLargeMessageBytes || largest_index) {
      return;
    }
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(rest.data()),
                                                 static_cast<int>(total));
    int index = 0;
    // A request of countless small fields is not worth searching.
    for (int fields = 0; fields < 4 * kMaxListLength; ++fields) {
      const uint32_t tag = input.ReadTag();
      const size_t length_at = input.CurrentPosition();
      int length = 0;
      const bool is_whole = tag == kRawContents
                                ? input.ReadVarintSizeAsInt(&length) && input.Skip(length)
                                : Wire::SkipField(&input, tag);
      if (!is_whole) {
        return;
      }
      if (const size_t size = length; size > total / 2) {
        const size_t end = input.CurrentPosition();
        largest.swap(rest);
        rest.assign(largest, 0, length_at).append(1, '\0').append(largest, end);
        largest.resize(end);
        largest.erase(0, end - size);
        largest_index = index;
        return;
      }
      index += tag == kRawContents ? 1 : 0;
    }
  }

  // Frees the serialised bytes as it parses.
  InTritonsTerms<RelayedRequest> Parse() {
    SetLargestTensorAside();
    RelayedRequest parsed = {.original_bytes = total};
    auto& contents = *parsed.original.mutable_raw_input_contents();
    if (!GrpcMessage(std::move(rest)).ParseInto(parsed.original, kContentsField, contents)) {
      return RefuseUnparsable();
    }
    if (largest_index) {
      contents[*largest_index] = std::move(largest);
    }
    return parsed;
  }

  std::string rest;
  size_t total = rest.size();
  std::string largest;
  // The index of `largest` in the raw contents.
  std::optional<int> largest_index;
};

}  // namespace

void ParseInferRequest(Scheduler& scheduler, std::string bytes,
                       Function<void(InTritonsTerms<RelayedRequest>)> parsed) {
  RequestBytes request = {std::move(bytes)};
  if (request.total <= kMostBytesCopiedOnLoop) {
    request.SetLargestTensorAside();
  }
  const size_t size = request.rest.size();
  scheduler.OffloadIfLarge(
      size, [request = std::move(request)]() mutable { return request.Parse(); },
      std::move(parsed));
}

InTritonsTerms<> Translate(Broker& broker, const Session& session, RelayedRequest& relayed) {
  // This header can crash Triton before 2.68, so our stream handler implements it instead.
  std::erase_if(relayed.headers,
                [](const auto& header) { return header.first == "triton_grpc_error"; });
  InTritonsTerms<> translated = FillInNative(session, relayed);
  if (!translated) {
    broker.NoteTurnedAway(session.caller, session.token, relayed.original.model_name(),
                          MakeError(v1::REASON_INVALID_REQUEST, translated.error().text));
  }
  return translated;
}

InTritonsTerms<> Translate(ApiContext& context, const GrpcCall& call, RelayedRequest& relayed) {
  const Result<const Session*> found = SessionOfProcess(context, call.From());
  if (!found) {
    context.broker.NoteTurnedAway(call.Who(), "", relayed.original.model_name(), found.error());
    return Refuse(found.error());
  }
  relayed.headers = call.OwnHeaders();
  return Translate(context.broker, **found, relayed);
}

}  // namespace tensorlease::daemon
