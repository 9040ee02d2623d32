#include "upstream/grpc/wire.h"

#include "base/datatype.h"
#include "upstream/sequence_end.h"
#include "upstream/tensor_size.h"
#include "upstream/wire.h"

namespace tensorlease::daemon {
namespace {

// A visitor that adds parameters to a message.
class AddTo {
 public:
  explicit AddTo(auto& message) : parameters_(message.mutable_parameters()) {}

  void operator()(const std::string& name, bool value) { At(name).set_bool_param(value); }
  void operator()(const std::string& name, int64_t value) { At(name).set_int64_param(value); }
  void operator()(const std::string& name, double value) { At(name).set_double_param(value); }
  void operator()(const std::string& name, const std::string& value) {
    At(name).set_string_param(value);
  }

 private:
  inference::InferParameter& At(const std::string& name) { return (*parameters_)[name]; }

  google::protobuf::Map<std::string, inference::InferParameter>* parameters_;
};

v1::Parameter DecodeParameter(const inference::InferParameter& from) {
  v1::Parameter parameter;
  if (from.has_bool_param()) {
    parameter.set_bool_value(from.bool_param());
  } else if (from.has_int64_param()) {
    parameter.set_int_value(from.int64_param());
  } else if (from.has_double_param()) {
    parameter.set_double_value(from.double_param());
  } else {
    parameter.set_string_value(from.string_param());
  }
  return parameter;
}

void Describe(const v1::Tensor& tensor, auto& encoded) {
  encoded.set_name(tensor.name());
  encoded.set_datatype(std::string(DataTypeName(tensor.datatype())));
  *encoded.mutable_shape() = tensor.shape();
}

// For a request that has no `original`: all but its outputs, and where its inputs lie.
inference::ModelInferRequest OutlineOfOurs(const Submission& submission) {
  const v1::InferRequest& request = submission.request;
  inference::ModelInferRequest encoded;
  encoded.set_model_name(request.model());
  encoded.set_id(request.id());
  VisitRequestParameters(submission, AddTo(encoded));
  for (const v1::Tensor& input : request.inputs()) {
    Describe(input, *encoded.add_inputs());
  }
  return encoded;
}

}  // namespace

GrpcMessage EncodeForGrpc(const Submission& submission,
                          const std::optional<std::string>& stream_id) {
  constexpr int kContents = inference::ModelInferRequest::kRawInputContentsFieldNumber;
  const bool relayed = submission.original != nullptr;
  const v1::InferRequest& request = submission.request;
  inference::ModelInferRequest head = relayed ? *submission.original : OutlineOfOurs(submission);
  head.set_model_version(submission.Version());
  if (relayed) {
    VisitSequenceParameters(submission, AddTo(head));
  }
  for (int index = 0; index < request.inputs_size(); ++index) {
    if (const v1::Tensor& input = request.inputs(index); input.has_slice()) {
      VisitSliceParameters(submission, input.slice(), AddTo(*head.mutable_inputs(index)));
    }
  }
  for (int index = 0; index < request.outputs_size(); ++index) {
    const v1::RequestedOutput& output = request.outputs(index);
    // An original lacks the outputs that the daemon has named in order to put one in a region.
    const bool is_new = index == head.outputs_size();
    if (is_new) {
      head.add_outputs()->set_name(output.name());
    }
    if (is_new || Submission::InRegion(output)) {
      VisitOutputParameters(submission, output, AddTo(*head.mutable_outputs(index)));
    }
  }
  if (stream_id) {
    head.set_id(*stream_id);
    AddTo{head}(kAskForFinalFlag, true);
  }
  GrpcMessage message(head);
  for (const v1::Tensor& input : request.inputs()) {
    if (input.has_data()) {
      message.AddBytes(kContents, input.data());
    } else if (!input.has_slice() && !relayed) {
      message.AddZeros(kContents, BytesOfZeros(input));
    }
  }
  return message;
}

size_t BytesToEncode(const Submission& submission) {
  return std::max<size_t>(InlineBytes(submission.request.inputs()), submission.original_bytes);
}

v1::InferResponse DecodeFromGrpc(inference::ModelInferResponse& reply) {
  v1::InferResponse response;
  response.set_model(reply.model_name());
  response.set_version(reply.model_version());
  for (const auto& [name, parameter] : reply.parameters()) {
    if (!IsReservedParameter(name)) {
      (*response.mutable_parameters())[name] = DecodeParameter(parameter);
    }
  }
  for (int index = 0; index < reply.outputs_size(); ++index) {
    const auto& tensor = reply.outputs(index);
    v1::Tensor& output = *response.add_outputs();
    output.set_name(tensor.name());
    output.set_datatype(DataTypeFromName(tensor.datatype()));
    *output.mutable_shape() = tensor.shape();
    const bool has_contents = index < reply.raw_output_contents_size();
    output.set_data(has_contents ? std::move(*reply.mutable_raw_output_contents(index)) : "");
  }
  reply.clear_raw_output_contents();
  return response;
}

inference::ModelInferResponse OutlineForGrpc(const v1::InferResponse& response) {
  inference::ModelInferResponse reply;
  reply.set_model_name(response.model());
  reply.set_model_version(response.version());
  reply.set_id(response.id());
  VisitParameters(response.parameters(), AddTo(reply));
  for (const v1::Tensor& output : response.outputs()) {
    Describe(output, *reply.add_outputs());
  }
  return reply;
}

}  // namespace tensorlease::daemon
