// Triton's own gRPC API on the daemon's socket, so that existing programs need only a new address.
// The calling process is the session. Calls about shared memory and inference are translated onto
// the broker; all others go to Triton as they came.
//
// Errors have Triton's own codes and texts, which existing programs may match on. Those that only
// the daemon gives, such as an exceeded quota, keep the daemon's text.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "api/inference.h"
#include "api/transport/grpc/call.h"
#include "api/transport/router.h"
#include "tensorlease/relay/relay.pb.h"

namespace tensorlease::daemon {

// `method` is the bare name. Nothing has been received on the call yet.
void ServeTritonApi(ApiContext& context, const std::string& method, const GrpcCallPtr& call);

// Adds the method "Relay", by which the Python accelerator calls this API in a session of its own.
void AddRelayMethod(Router& router);

// Those two use the rest.

// What a connection may hold in this API: room for two of the largest requests that Triton takes.
inline constexpr uint64_t kMostRelayedBytes = uint64_t{4} << 30;
// Copying up to this many bytes is faster than handing the work to a worker.
inline constexpr size_t kMostBytesCopiedOnLoop = size_t{1} << 20;

template <typename T = void>
using InTritonsTerms = tl::expected<T, GrpcStatus>;

template <typename... Args>
tl::unexpected<GrpcStatus> Refuse(int code, fmt::format_string<Args...> format, Args&&... args) {
  return tl::unexpected(GrpcStatus{code, fmt::format(format, std::forward<Args>(args)...)});
}

inline tl::unexpected<GrpcStatus> Refuse(const Error& error) {
  return Refuse(GrpcCodeOf(error.reason()), "{}", error.message());
}

inline tl::unexpected<GrpcStatus> RefuseUnparsable() {
  return Refuse(grpc::INTERNAL, "Unable to parse request");
}

// Every answer is a RelayResponse until it is sent, whichever way its call came.
inline relay::RelayResponse AsRelayed(const tl::unexpected<GrpcStatus>& refusal) {
  relay::RelayResponse answer;
  answer.mutable_failure()->set_code(refusal.value().code);
  answer.mutable_failure()->set_text(refusal.value().text);
  return answer;
}

// An inference request in Triton's API.
struct RelayedRequest {
  // See Submission::original.
  inference::ModelInferRequest original;
  size_t original_bytes = 0;
  Headers headers;
  // The caller is the accelerator, which has leases of its own. The other two are as in
  // relay.proto.
  bool has_leases = false;
  bool is_repeatable = false;
  bool from_http = false;
  // Stands for the caller's stream, whose requests to one model stay in order. 0 if there is none.
  uint64_t channel = 0;
  // As in Submission.
  bool may_leave_channel = false;

  // Translate sets the rest. This is the request with slices and a sequence that the broker can
  // see.
  v1::InferRequest native;
  // Whether `native` says everything that `original` does.
  bool is_plain = false;
  // The caller's name for each region, by lease id.
  std::map<uint64_t, std::string> region_names;
};

// Takes a worker for a large request.
void ParseInferRequest(Scheduler& scheduler, std::string bytes,
                       Function<void(InTritonsTerms<RelayedRequest>)> parsed);

// Resolves the session's region names. It validates only the parameters that it removes.
// The broker counts what it refuses.
InTritonsTerms<> Translate(Broker& broker, const Session& session, RelayedRequest& relayed);
// The same, in the session of the caller's process and with the call's headers.
InTritonsTerms<> Translate(ApiContext& context, const GrpcCall& call, RelayedRequest& relayed);

// Where the answer to a relayed request goes. Neither function may call the broker.
struct RelaySink {
  // Set for a request on a caller's stream. If the model is decoupled, it gets `is_decoupled` as
  // the request is sent, and then each `part`.
  Function<void(relay::RelayResponse, Task more)> part;
  // Gets `infer`, `failure`, or neither if all responses went to `part`. ModelStreamInfer gets
  // `part` in place of `infer`, since Triton's message may have fields that we do not know.
  Function<void(relay::RelayResponse)> done;
};

std::weak_ptr<Request> SubmitRelayed(ApiContext& context, const Call& call, RelayedRequest relayed,
                                     RelaySink sink);

void ServeInferStream(ApiContext& context, const GrpcCallPtr& call);

// Serves Triton's six calls about shared memory, from the session's own names. Returns false if the
// method is none of them.
bool ServeRegionCall(Broker& broker, const Session& session, const Caller& caller,
                     std::string_view method, const std::string& request,
                     const std::function<void(relay::RelayResponse)>& done);

void PassThrough(Triton& triton, const std::string& method, const GrpcCallPtr& call,
                 std::string first_message);

}  // namespace tensorlease::daemon
