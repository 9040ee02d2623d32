#include "upstream/grpc/wire.h"

#include <type_traits>

#include "base/datatype.h"
#include "upstream/tensor_size.h"

namespace tensorlease::daemon {
namespace {

// A visitor that adds parameters to a message.
auto AddTo(auto& message) {
  return [&message]<typename Value>(const std::string& name, const Value& value) {
    inference::InferParameter& parameter = (*message.mutable_parameters())[name];
    if constexpr (std::is_same_v<Value, bool>) {
      parameter.set_bool_param(value);
    } else if constexpr (std::is_same_v<Value, int64_t>) {
      parameter.set_int64_param(value);
    } else if constexpr (std::is_same_v<Value, double>) {
      parameter.set_double_param(value);
    } else {
      parameter.set_string_param(value);
    }
  };
}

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

}  // namespace

GrpcMessage EncodeForGrpc(const Submission& submission,
                          const std::optional<std::string>& stream_id) {
  constexpr int kContents = inference::ModelInferRequest::kRawInputContentsFieldNumber;
  const bool relayed = submission.original != nullptr;
  const v1::InferRequest& request = submission.request;
  inference::ModelInferRequest head;
  if (relayed) {
    head = *submission.original;
    VisitSequenceParameters(submission, AddTo(head));
  } else {
    head.set_model_name(request.model());
    head.set_id(request.id());
    VisitRequestParameters(submission, AddTo(head));
  }
  head.set_model_version(submission.Version());
  for (int index = 0; index < request.inputs_size(); ++index) {
    const v1::Tensor& input = request.inputs(index);
    if (!relayed) {
      Describe(input, *head.add_inputs());
    }
    if (input.has_slice()) {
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
    AddTo(head)(kAskForFinalFlag, true);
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

TritonReply ParseUnaryReply(const GrpcStatus& status, GrpcMessage& bytes) {
  constexpr int kContents = inference::ModelInferResponse::kRawOutputContentsFieldNumber;
  TritonReply reply = {.code = status.code};
  inference::ModelInferResponse& message = *reply.original.emplace().mutable_infer_response();
  if (!status.IsOk()) {
    reply.response = Failure(ClassifyInference(status.Fault()));
  } else if (bytes.ParseInto(message, kContents, *message.mutable_raw_output_contents())) {
    reply.response = DecodeFromGrpc(message);
  } else {
    reply.response = Failure(ClassifyInference(GrpcStatus::Unparsable().Fault()));
  }
  return reply;
}

inference::ModelStreamInferResponse ParseStreamReply(GrpcMessage& bytes) {
  inference::ModelStreamInferResponse message;
  if (!bytes.ParseInto(message)) {
    message.set_error_message(GrpcStatus::Unparsable().text);
    AddFinalFlag(message, false);
  }
  return message;
}

StreamReply DecodeStreamReply(inference::ModelStreamInferResponse message) {
  using Kind = UpstreamFault::Kind;
  const auto& parameters = message.infer_response().parameters();
  const std::string& text = message.error_message();
  const bool from_backend = parameters.contains(kFinalFlag);
  const bool is_final = from_backend ? parameters.at(kFinalFlag).bool_param() : !text.empty();
  Result<v1::InferResponse> response = DecodeFromGrpc(*message.mutable_infer_response());
  if (!text.empty()) {
    response = Failure(from_backend ? ClassifyInference({Kind::kUncoded, text})
                                    : Settled(ClassifyInference({Kind::kRefused, text})));
  }
  return {{std::move(response), std::move(message)}, from_backend, is_final};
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
