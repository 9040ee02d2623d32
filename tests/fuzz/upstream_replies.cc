// What Triton, or whatever listens on its port, sends back.

#include <array>

#include "api/outputs.h"
#include "broker/models.h"
#include "target.h"
#include "upstream/classifier.h"
#include "upstream/grpc/wire.h"
#include "upstream/http/wire.h"

namespace tensorlease::daemon {
namespace {

constexpr std::array<unsigned, 6> kHttpStatuses = {200, 400, 404, 500, 501, 503};
constexpr int kGrpcCodes = 17;

// Takes a decoded reply on to the client, as the broker does.
bool Deliver(v1::InferResponse response) {
  constexpr uint64_t kRoom = 64;
  static const auto request = FromText<v1::InferRequest>(fmt::format(
      R"(outputs {{ name: "y" slice {{ byte_size: {} }} }} outputs {{ name: "x" }})", kRoom));
  SortOutputs(request, Model(), response);
  for (v1::Tensor& output : *response.mutable_outputs()) {
    const v1::RequestedOutput& asked = Requested(request, output.name());
    if (asked.has_slice() && !Accepted(BindOutput(asked.slice(), output))) {
      return false;
    }
    Expect(output.slice().byte_size() <= kRoom, "an output lies within its slice");
  }
  ExpectDeliverable(response);
  return true;
}

// The first byte picks the status, and the second is the length of the JSON, or 0 for none given.
bool RunHttpReplies(std::string_view input) {
  if (input.size() < 2) {
    return false;
  }
  const auto status = static_cast<uint8_t>(input[0]);
  const auto json_length = static_cast<uint8_t>(input[1]);
  const HttpReply reply = {
      .status = kHttpStatuses[status % kHttpStatuses.size()],
      .json_length = json_length > 0 ? std::optional<size_t>(json_length) : std::nullopt,
      .body = std::string(input.substr(2))};
  const Result<v1::InferResponse> response = DecodeFromHttp(reply, {});
  return Accepted(response) ? Deliver(*response) : reply.status != 200;
}

bool RunGrpcReplies(std::string_view input) {
  inference::ModelInferResponse reply;
  return Parse(input, reply) && Deliver(DecodeFromGrpc(reply));
}

// The first byte picks the code.
bool RunUpstreamErrors(std::string_view input) {
  if (input.empty()) {
    return false;
  }
  const auto code = static_cast<uint8_t>(input.front());
  const std::string text(input.substr(1));
  for (const UpstreamFault& fault :
       {UpstreamFault::FromGrpc(1 + (code % (kGrpcCodes - 1)), text),
        UpstreamFault::FromHttp(kHttpStatuses[1 + (code % (kHttpStatuses.size() - 1))], text)}) {
    const Error error = ClassifyInference(fault);
    ExpectClear(error);
    ExpectClear(ClassifyControl(fault));
    const bool broke = fault.kind == UpstreamFault::Kind::kBroken;
    const bool from_ensemble = error.upstream_message().find("in ensemble '") != std::string::npos;
    Expect(!broke || !error.settled() || error.outcome() == v1::OUTCOME_NOT_RUN || from_ensemble,
           "a call that broke has not settled, unless the words are Triton's own");
  }
  return true;
}

}  // namespace

FuzzTarget HttpRepliesTarget() {
  const std::string with_bytes =
      R"({"model_name":"m","model_version":"1","outputs":[)"
      R"({"name":"x","datatype":"INT32","shape":[1,2],"parameters":{"binary_data_size":8}}]})";
  const std::string in_lease =
      R"({"model_name":"m","model_version":"1","parameters":{"a":true,"b":-1,"c":0.5,"d":"\u00e9"},)"
      R"("outputs":[{"name":"y","datatype":"FP32","shape":[4,4]}]})";
  return {.run = RunHttpReplies,
          .seeds = {std::string{0, static_cast<char>(with_bytes.size())} + with_bytes + "12345678",
                    std::string{0, 0} + in_lease,
                    std::string{2, 0} + R"({"error":"Request for unknown model: 'm'"})"}};
}

FuzzTarget GrpcRepliesTarget() {
  const auto reply = FromText<inference::ModelInferResponse>(R"(model_name: "m" model_version: "1"
      parameters { key: "a" value { int64_param: 1 } }
      outputs { name: "x" datatype: "BYTES" shape: 1 } raw_output_contents: "\1\0\0\0x"
      outputs { name: "y" datatype: "FP32" shape: [4, 4] } raw_output_contents: "")");
  return {RunGrpcReplies,
          {reply.SerializeAsString()},
          &inference::ModelInferResponse::default_instance()};
}

FuzzTarget UpstreamErrorsTarget() {
  const std::string too_small =
      "\14shared memory size specified with the request for output 'y' (64 bytes) should be at "
      "least 80000 bytes to hold the results";
  return {.run = RunUpstreamErrors,
          .seeds = {"\4Unable to find shared memory region: 'r'",
                    "\2[request id: 7] input byte size mismatch for input 'x' for model 'm'",
                    too_small, "\15This protocol is restricted, expecting header 'key'",
                    "\15Request timeout expired"}};
}

}  // namespace tensorlease::daemon
