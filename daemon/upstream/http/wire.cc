#include "upstream/http/wire.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

#include <array>
#include <boost/json.hpp>

#include "base/datatype.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

namespace json = boost::json;

// Room on the stack for the JSON of a usual request or reply.
struct Scratch {
  std::array<unsigned char, 4096> bytes;
  json::monotonic_resource resource{bytes.data(), bytes.size()};
};

// Adds a "parameters" object. `visit_all` must call its argument once for each parameter.
void AddParameters(json::object& object, auto visit_all) {
  json::object& parameters = object["parameters"].emplace_object();
  visit_all([&](json::string_view name, const auto& value) { parameters.emplace(name, value); });
}

std::string EncodeJson(const Submission& submission) {
  const v1::InferRequest& request = submission.request;
  Scratch scratch;
  json::object root(&scratch.resource);
  if (!request.id().empty()) {
    root.emplace("id", request.id());
  }
  AddParameters(root, [&](auto add) {
    VisitRequestParameters(submission, add);
    if (request.outputs().empty()) {
      add("binary_data_output", true);
    }
  });
  json::array& inputs = root["inputs"].emplace_array();
  for (const v1::Tensor& input : request.inputs()) {
    json::object& tensor = inputs.emplace_back(nullptr).emplace_object();
    tensor.emplace("name", input.name());
    tensor.emplace("datatype", json::string_view(DataTypeName(input.datatype())));
    tensor.emplace("shape",
                   json::array(input.shape().begin(), input.shape().end(), &scratch.resource));
    AddParameters(tensor, [&](auto add) {
      if (input.has_slice()) {
        VisitSliceParameters(submission, input.slice(), add);
      } else {
        add("binary_data_size", input.data().size());
      }
    });
  }
  json::array& outputs = root["outputs"].emplace_array();
  for (const v1::RequestedOutput& output : request.outputs()) {
    json::object& tensor = outputs.emplace_back(nullptr).emplace_object();
    tensor.emplace("name", output.name());
    AddParameters(tensor, [&](auto add) {
      VisitOutputParameters(submission, output, add);
      if (!Submission::InRegion(output)) {
        add("binary_data", true);
      }
    });
  }
  return json::serialize(root);
}

// The functions below throw when the reply is not as Triton's API says.

v1::Parameter DecodeParameter(const json::value& value) {
  v1::Parameter parameter;
  if (value.is_bool()) {
    parameter.set_bool_value(value.get_bool());
  } else if (value.is_double()) {
    parameter.set_double_value(value.get_double());
  } else if (value.is_number()) {
    parameter.set_int_value(value.to_number<int64_t>());
  } else {
    parameter.set_string_value(std::string(value.as_string()));
  }
  return parameter;
}

// Returns how many of the bytes after the JSON are the tensor's.
size_t DecodeOutput(const json::value& tensor, v1::Tensor& output) {
  output.set_name(std::string(tensor.at("name").as_string()));
  output.set_datatype(DataTypeFromName(tensor.at("datatype").as_string()));
  for (const json::value& dimension : tensor.at("shape").as_array()) {
    output.add_shape(dimension.to_number<int64_t>());
  }
  json::error_code absent;
  const json::value* size = tensor.find_pointer("/parameters/binary_data_size", absent);
  return size != nullptr ? size->to_number<size_t>() : 0;
}

// We never ask for an output as JSON. Triton falls back on that, and leaves the slice untouched,
// once a cached output has not fitted there.
Failure RefuseJsonData(const v1::Tensor& output, const json::array& elements,
                       const v1::InferRequest& request) {
  uint64_t size = FixedByteSize(output.datatype(), ShapeOf(output)).value_or(0);
  if (output.datatype() == v1::DATA_TYPE_BYTES) {
    for (const json::value& element : elements) {
      size += sizeof(uint32_t) + element.as_string().size();
    }
  }
  const v1::RequestedOutput& asked = Requested(request, output.name());
  if (asked.has_slice() && size > asked.slice().byte_size()) {
    return OutputTooSmall(output.name(), size, asked.slice().byte_size());
  }
  return OutputMisplaced(output.name());
}

// Gives each output its bytes, which start at `offset` in the body. An output that is most of the
// body takes over the buffer, to avoid a copy.
Result<> DecodeOutputs(const json::array& tensors, std::string body, size_t offset,
                       const v1::InferRequest& request, v1::InferResponse& response) {
  Result<> placed;
  v1::Tensor* largest = nullptr;
  std::string_view its_bytes;
  for (const json::value& tensor : tensors) {
    v1::Tensor& output = *response.add_outputs();
    const size_t size = DecodeOutput(tensor, output);
    const std::string_view bytes = std::string_view(body).substr(offset, size);
    offset += size;
    if (bytes.size() < size) {
      throw std::out_of_range("it is shorter than its outputs");
    }
    if (size > std::max(body.size() / 2, kLargeMessageBytes)) {
      largest = &output;
      its_bytes = bytes;
    } else {
      output.set_data(bytes.data(), size);
    }
    const json::value* data = tensor.as_object().if_contains("data");
    if (data != nullptr && !data->as_array().empty() &&
        (placed || placed.error().reason() != v1::REASON_OUTPUT_TOO_SMALL)) {
      placed = RefuseJsonData(output, data->as_array(), request);
    }
  }
  if (largest != nullptr) {
    body.erase(0, its_bytes.data() - body.data()).resize(its_bytes.size());
    largest->set_data(std::move(body));
  }
  return placed;
}

Result<v1::InferResponse> DecodeSuccess(HttpReply reply, const v1::InferRequest& request) {
  const size_t json_length = reply.json_length.value_or(reply.body.size());
  Scratch scratch;
  const json::value parsed = json::parse(std::string_view(reply.body).substr(0, json_length),
                                         &scratch.resource, {.allow_invalid_utf8 = true});
  const json::object& root = parsed.as_object();

  v1::InferResponse response;
  response.set_model(std::string(root.at("model_name").as_string()));
  response.set_version(std::string(root.at("model_version").as_string()));
  if (const json::value* parameters = root.if_contains("parameters")) {
    for (const auto& [name, value] : parameters->as_object()) {
      if (!IsReservedParameter(name)) {
        (*response.mutable_parameters())[std::string(name)] = DecodeParameter(value);
      }
    }
  }
  if (const json::value* outputs = root.if_contains("outputs")) {
    RETURN_IF_ERROR(
        DecodeOutputs(outputs->as_array(), std::move(reply.body), json_length, request, response));
  }
  return response;
}

std::string ErrorText(const std::string& body) {
  json::error_code malformed;
  const json::value root = json::parse(body, malformed);
  const json::value* text = root.find_pointer("/error", malformed);
  return text != nullptr && text->is_string() ? std::string(text->get_string()) : body;
}

}  // namespace

bool SuitsHttp(const Submission& submission) {
  // Above this, copying on the loop costs other clients more than HTTP saves.
  constexpr uint64_t kMostInlineBytes = uint64_t{256} << 10;
  const v1::InferRequest& request = submission.request;
  const auto needs_no_escape = [](unsigned char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
  };
  // JSON has no NaN, and Triton's parser may change the last digit of other doubles.
  const auto is_double = [](const auto& parameter) { return parameter.second.has_double_value(); };
  // Over HTTP, classifying an output that turns out empty kills Triton.
  const auto classifies = [](const auto& output) { return output.classification() > 0; };
  // A dropped HTTP request can keep a sequence's slot.
  return !submission.dispatch.sequence_id && !submission.needs_grpc &&
         (submission.dispatch.channel == 0 || submission.may_leave_channel) &&
         InlineBytes(request.inputs()) <= kMostInlineBytes &&
         std::ranges::all_of(request.model(), needs_no_escape) &&
         std::ranges::none_of(request.outputs(), classifies) &&
         std::none_of(request.parameters().begin(), request.parameters().end(), is_double);
}

std::string EncodeForHttp(const Submission& submission) {
  const v1::InferRequest& request = submission.request;
  const std::string json_part = EncodeJson(submission);
  std::string encoded = absl::StrCat(
      "POST /v2/models/", request.model(), submission.Version().empty() ? "" : "/versions/",
      submission.Version(), "/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: ",
      json_part.size() + InlineBytes(request.inputs()));
  if (!std::ranges::all_of(request.inputs(), &v1::Tensor::has_slice)) {
    absl::StrAppend(&encoded, "\r\nInference-Header-Content-Length: ", json_part.size());
  }
  for (const auto& [name, value] : submission.headers) {
    absl::StrAppend(&encoded, "\r\n", name, ": ", value);
  }
  absl::StrAppend(&encoded, "\r\n\r\n", json_part);
  for (const v1::Tensor& input : request.inputs()) {
    encoded += input.data();
  }
  return encoded;
}

std::string EncodeRegistration(const std::string& name, const RegionAddress& address) {
  const std::string body = json::serialize(
      json::object{{"key", address.key}, {"offset", 0}, {"byte_size", address.byte_size}});
  return absl::StrCat("POST /v2/systemsharedmemory/region/", name,
                      "/register HTTP/1.1\r\nHost: localhost\r\nContent-Length: ", body.size(),
                      "\r\n\r\n", body);
}

Result<v1::InferResponse> DecodeFromHttp(HttpReply reply, const v1::InferRequest& request) {
  if (reply.status != 200) {
    return Failure(ClassifyInference(UpstreamFault::FromHttp(reply.status, ErrorText(reply.body))));
  }
  Result<v1::InferResponse> decoded;
  try {
    decoded = DecodeSuccess(std::move(reply), request);
  } catch (const std::exception& malformed) {
    decoded =
        Fail(v1::REASON_INTERNAL, "cannot understand Triton's HTTP reply: {}", malformed.what());
  }
  return decoded ? std::move(decoded) : Failure(Settled(decoded.error(), v1::OUTCOME_RAN));
}

}  // namespace tensorlease::daemon
