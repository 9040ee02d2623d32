#include "api/triton/translation.h"

#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "api/checks.h"
#include "api/transport/session_anchor.h"
#include "base/datatype.h"
#include "broker/api_limits.h"
#include "broker/client_memory/client_regions.h"

namespace tensorlease::daemon {
namespace {

using inference::InferParameter;
using inference::ModelInferRequest;
using Parameters = google::protobuf::Map<std::string, InferParameter>;

constexpr const char* kRegion = "shared_memory_region";
constexpr const char* kOffset = "shared_memory_offset";
constexpr const char* kByteSize = "shared_memory_byte_size";

const InferParameter* Find(const Parameters& parameters, const char* name) {
  const auto found = parameters.find(name);
  return found == parameters.end() ? nullptr : &found->second;
}

// Triton makes the same checks, but a request that names a region must not reach it untranslated.
InTritonsTerms<> CheckRegionParameters(const Parameters& parameters, const std::string& tensor) {
  const auto wrong_type = [&](const char* name, const char* type) {
    return Refuse(grpc::INVALID_ARGUMENT,
                  fmt::format("invalid value type for '{}' parameter for tensor '{}', expected {}.",
                              name, tensor, type));
  };
  if (!parameters.at(kRegion).has_string_param()) {
    return wrong_type(kRegion, "string_param");
  }
  for (const char* name : {kOffset, kByteSize}) {
    if (const InferParameter* number = Find(parameters, name);
        number && !number->has_int64_param()) {
      return wrong_type(name, "int64_param");
    }
  }
  if (!parameters.contains(kByteSize)) {
    return Refuse(grpc::INVALID_ARGUMENT,
                  fmt::format("'{}' must be specified along with '{}' parameter for tensor '{}'",
                              kByteSize, kRegion, tensor));
  }
  return {};
}

// Removes a tensor's shared-memory parameters, and returns them as a slice.
InTritonsTerms<v1::Slice> TakeSlice(auto& tensor, const Session& session, Asked& asked) {
  Parameters& parameters = *tensor.mutable_parameters();
  if (auto checked = CheckRegionParameters(parameters, tensor.name()); !checked) {
    return tl::unexpected(std::move(checked.error()));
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
    return Refuse(grpc::NOT_FOUND, fmt::format("Unable to find shared memory region: '{}'{}{}",
                                               name, cause.empty() ? "" : ": ", cause));
  }
  if (range.End() > alias->byte_size()) {
    return Refuse(grpc::INVALID_ARGUMENT,
                  fmt::format("Invalid offset{} for shared memory region: '{}'",
                              range.offset >= alias->byte_size() ? "" : " + byte size", name));
  }
  asked.region_names.emplace(alias->lease_id(), name);
  v1::Slice slice;
  slice.set_lease_id(alias->lease_id());
  slice.set_offset(alias->offset() + range.offset);
  slice.set_byte_size(range.size);
  return slice;
}

InTritonsTerms<> TakeInputs(const Session& session, Asked& asked, v1::InferRequest& request) {
  ModelInferRequest& rest = asked.original.request;
  auto raw = rest.mutable_raw_input_contents()->begin();
  for (auto& tensor : *rest.mutable_inputs()) {
    v1::Tensor& input = *request.add_inputs();
    input.set_name(tensor.name());
    input.set_datatype(DataTypeFromName(tensor.datatype()));
    *input.mutable_shape() = tensor.shape();
    if (!tensor.parameters().contains(kRegion)) {
      if (raw != rest.mutable_raw_input_contents()->end()) {
        input.set_data(std::move(*raw++));
      }
    } else if (tensor.has_contents()) {
      return Refuse(grpc::INVALID_ARGUMENT,
                    fmt::format("unexpected 'content' provided when using shared memory for input "
                                "tensor '{}' for model '{}'",
                                tensor.name(), rest.model_name()));
    } else if (auto slice = TakeSlice(tensor, session, asked); !slice) {
      return tl::unexpected(std::move(slice.error()));
    } else if (slice->byte_size() == 0) {
      // Older Tritons refuse an empty slice.
      input.set_data("");
    } else {
      *input.mutable_slice() = *slice;
    }
  }
  rest.mutable_raw_input_contents()->DeleteSubrange(0, rest.raw_input_contents_size());
  return {};
}

InTritonsTerms<> TakeOutputs(const Session& session, Asked& asked, v1::InferRequest& request) {
  for (auto& tensor : *asked.original.request.mutable_outputs()) {
    v1::RequestedOutput& output = *request.add_outputs();
    output.set_name(tensor.name());
    if (const InferParameter* classes = Find(tensor.parameters(), "classification")) {
      output.set_classification(classes->int64_param() > 0 ? 1 : 0);
    }
    if (tensor.parameters().contains(kRegion)) {
      if (output.classification() > 0) {
        return Refuse(grpc::INVALID_ARGUMENT,
                      "output can't set both 'shared_memory_region' and 'classification'");
      }
      auto slice = TakeSlice(tensor, session, asked);
      if (!slice) {
        return tl::unexpected(std::move(slice.error()));
      }
      asked.rooms.emplace(tensor.name(), slice->byte_size());
      *output.mutable_slice() = *slice;
    }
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

GrpcStatus CountRefusal(Broker& broker, const Caller& caller, const std::string& token,
                        const std::string& model, GrpcStatus refusal) {
  broker.NoteTurnedAway(caller, token, model, MakeError(v1::REASON_INVALID_REQUEST, refusal.text));
  return refusal;
}

bool SaysNothingMore(const auto& message) {
  return message.parameters().empty() && message.GetReflection()->GetUnknownFields(message).empty();
}

bool IsPlain(const Asked& asked, const v1::InferRequest& request) {
  const ParsedRequest& original = asked.original;
  const auto has_type = [](const v1::Tensor& input) {
    return input.datatype() != v1::DATA_TYPE_UNSPECIFIED &&
           input.content_case() != v1::Tensor::CONTENT_NOT_SET;
  };
  const auto says_nothing_more = [](const auto& tensor) { return SaysNothingMore(tensor); };
  return SaysNothingMore(original.request) && std::ranges::all_of(request.inputs(), has_type) &&
         std::ranges::none_of(original.request.inputs(),
                              &ModelInferRequest::InferInputTensor::has_contents) &&
         std::ranges::all_of(original.request.inputs(), says_nothing_more) &&
         std::ranges::all_of(original.request.outputs(), says_nothing_more);
}

// A serialised request. If one tensor is most of it, that tensor keeps the buffer and only the rest
// is parsed, since new pages for the tensor would cost far more than moving its bytes does.
class RequestBytes {
 public:
  explicit RequestBytes(std::string bytes) : size_(bytes.size()), to_parse_(std::move(bytes)) {}

  size_t BytesToParse() const { return to_parse_.size(); }

  // Leaves an empty tensor in its place.
  void SetLargestTensorAside() {
    using Wire = google::protobuf::internal::WireFormatLite;
    constexpr uint32_t kRawContents = Wire::MakeTag(ModelInferRequest::kRawInputContentsFieldNumber,
                                                    Wire::WIRETYPE_LENGTH_DELIMITED);
    if (to_parse_.size() <= kLargeMessageBytes || largest_index_) {
      return;
    }
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(to_parse_.data()),
                                                 static_cast<int>(size_));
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
      if (const size_t size = length; size > size_ / 2) {
        const size_t end = input.CurrentPosition();
        largest_.swap(to_parse_);
        to_parse_.assign(largest_, 0, length_at).append(1, '\0').append(largest_, end);
        largest_.resize(end);
        largest_.erase(0, end - size);
        largest_index_ = index;
        return;
      }
      index += tag == kRawContents ? 1 : 0;
    }
  }

  // Frees the serialised bytes as it parses.
  InTritonsTerms<ParsedRequest> Parse() {
    SetLargestTensorAside();
    ParsedRequest parsed = {.bytes = size_};
    auto& contents = *parsed.request.mutable_raw_input_contents();
    if (!GrpcMessage(std::move(to_parse_))
             .ParseInto(parsed.request, ModelInferRequest::kRawInputContentsFieldNumber,
                        contents)) {
      return tl::unexpected(UnparsableRequest());
    }
    if (largest_index_) {
      contents[*largest_index_] = std::move(largest_);
    }
    return parsed;
  }

 private:
  size_t size_;
  std::string to_parse_;
  std::string largest_;
  // The index of `largest_` in the raw contents.
  std::optional<int> largest_index_;
};

}  // namespace

std::string Asked::NameOfLostRegion(const Error& error) const {
  for (const auto& [lease, name] : region_names) {
    if (error.message().starts_with(LeaseLost(LeaseId{lease}, "").message())) {
      return name;
    }
  }
  return region_names.empty() ? "" : region_names.begin()->second;
}

void ParseInferRequest(Scheduler& scheduler, std::string bytes,
                       Function<void(InTritonsTerms<ParsedRequest>)> parsed) {
  RequestBytes request(std::move(bytes));
  if (request.BytesToParse() <= kMostBytesCopiedOnLoop) {
    request.SetLargestTensorAside();
  }
  const size_t size = request.BytesToParse();
  scheduler.OffloadIfLarge(
      size, [request = std::move(request)]() mutable { return request.Parse(); },
      std::move(parsed));
}

InTritonsTerms<Translation> TranslateForCaller(Loop& loop, Broker& broker, const GrpcCall& call,
                                               InTritonsTerms<ParsedRequest> parsed) {
  if (!parsed) {
    return tl::unexpected(CountRefusal(broker, call.Who(), "", "", std::move(parsed.error())));
  }
  const Result<const Session*> found = SessionOfProcess(loop, broker, call.From());
  if (!found) {
    broker.NoteTurnedAway(call.Who(), "", parsed->request.model_name(), found.error());
    return tl::unexpected(InferenceStatus(found.error(), {}));
  }
  return Translate(broker, **found, std::move(*parsed), call.OwnHeaders());
}

InTritonsTerms<Translation> Translate(Broker& broker, const Session& session,
                                      ParsedRequest original, Headers headers) {
  ModelInferRequest& request = original.request;
  if (original.bytes > kMaxUpstreamBytes) {
    return tl::unexpected(CountRefusal(
        broker, session.caller, session.token, request.model_name(),
        {.code = grpc::RESOURCE_EXHAUSTED,
         .text = fmt::format("a request may have at most {} bytes", kMaxUpstreamBytes)}));
  }
  Translation translation;
  Asked& asked = translation.asked;
  v1::InferRequest& ours = translation.request;
  ours.set_session(session.token);
  ours.set_model(request.model_name());
  ours.set_version(AsTritonReads(request.model_version()));
  ours.set_id(request.id());
  if (const InferParameter* priority = Find(request.parameters(), "priority")) {
    ours.set_priority(std::max<uint64_t>(priority->int64_param(), priority->uint64_param()));
  }
  TakeSequence(*request.mutable_parameters(), ours);
  asked.sequence = ours.sequence();
  asked.original = std::move(original);
  asked.headers = std::move(headers);
  // Do not forward this header, which can crash Triton before 2.68. Our stream handler implements
  // it.
  std::erase_if(asked.headers,
                [](const auto& header) { return header.first == "triton_grpc_error"; });
  return TakeInputs(session, asked, ours)
      .and_then([&] { return TakeOutputs(session, asked, ours); })
      .and_then([&] {
        return CheckRelayedRequest(ours).map_error(
            [&](const Error& error) { return InferenceStatus(error, asked); });
      })
      .map_error([&](GrpcStatus refusal) {
        return CountRefusal(broker, session.caller, session.token, ours.model(),
                            std::move(refusal));
      })
      .map([&] {
        asked.is_plain = IsPlain(asked, ours);
        return std::move(translation);
      });
}

}  // namespace tensorlease::daemon
