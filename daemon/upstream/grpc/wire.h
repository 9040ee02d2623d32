// Inference in the form of Triton's gRPC API.
#pragma once

#include "upstream/grpc/message.h"
#include "upstream/submission.h"

namespace tensorlease::daemon {

// Without this parameter, Triton sends nothing when a model ends a request with no last response.
inline constexpr const char* kAskForFinalFlag = "triton_enable_empty_final_response";

// On each message of a stream that comes from the model: whether it is the request's last.
inline constexpr const char* kFinalFlag = "triton_final_response";

inline void AddFinalFlag(inference::ModelStreamInferResponse& message, bool is_final) {
  (*message.mutable_infer_response()->mutable_parameters())[kFinalFlag].set_bool_param(is_final);
}

// Whether a message of a stream says nothing but that it is the last.
inline bool IsOnlyTheFinalFlag(const TritonReply& part) {
  return part.response && part.response->outputs().empty() && part.response->parameters().empty() &&
         part.original.value().infer_response().parameters().at(kFinalFlag).bool_param();
}

// `stream_id` is the request's id if it goes on a stream.
GrpcMessage EncodeForGrpc(const Submission& submission,
                          const std::optional<std::string>& stream_id = {});

// About how many bytes that copies.
size_t BytesToEncode(const Submission& submission);

// Takes the raw contents out of the reply, and leaves the rest.
v1::InferResponse DecodeFromGrpc(inference::ModelInferResponse& reply);

TritonReply ParseUnaryReply(const GrpcStatus& status, GrpcMessage& bytes);

// Bytes that cannot be parsed give an error that is not final.
inference::ModelStreamInferResponse ParseStreamReply(GrpcMessage& bytes);

struct StreamReply {
  TritonReply reply;
  // If not, Triton refused the request before it ran.
  bool from_backend = false;
  bool is_final = false;
};
StreamReply DecodeStreamReply(inference::ModelStreamInferResponse message);

// The reverse of DecodeFromGrpc: all but the raw contents.
inference::ModelInferResponse OutlineForGrpc(const v1::InferResponse& response);

}  // namespace tensorlease::daemon
