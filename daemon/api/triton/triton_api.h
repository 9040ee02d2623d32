// Triton's own gRPC API on the daemon's socket, so that existing programs need only a new address.
// The calling process is the session. Calls about shared memory and inference are translated onto
// the broker; all others go to Triton as they came.
#pragma once

#include <functional>
#include <string>

#include "api/inference.h"
#include "api/transport/router.h"
#include "api/triton/translation.h"
#include "tensorlease/relay/relay.pb.h"

namespace tensorlease::daemon {

// `method` is the bare name. Nothing has been received on the call yet.
void ServeTritonApi(ApiContext& context, const std::string& method, const GrpcCallPtr& call);

// Adds the method "Relay", by which the Python accelerator calls this API in a session of its own.
void AddRelayMethod(Router& router);

// Those two use the rest.

// Where the answer to a relayed request goes. Neither function may call the broker.
struct RelaySink {
  // Set for a request on a caller's stream. If the model is decoupled, it gets `is_decoupled` as
  // the request is sent, and then each `part`.
  Function<void(relay::RelayResponse, Task more)> part;
  // Gets `infer`, `failure`, or neither if all responses went to `part`. ModelStreamInfer gets
  // `part` in place of `infer`, since Triton's message may have fields that we do not know.
  Function<void(relay::RelayResponse)> done;
};

std::weak_ptr<Request> SubmitRelayed(ApiContext& context, const Call& call, Translation translation,
                                     RelaySink sink);

void ServeInferStream(ApiContext& context, const GrpcCallPtr& call);

// One type serves all six calls, because it holds the response's fields as unknown fields.
using RegionAnswer = std::function<void(InTritonsTerms<inference::Empty>)>;

// Serves Triton's six calls about shared memory, from the session's own names. Returns false if the
// method is none of them.
bool ServeRegionCall(Broker& broker, const Session& session, const std::string& method,
                     const Caller& caller, const std::string& request, const RegionAnswer& answer);

void PassThrough(Triton& triton, const std::string& method, const GrpcCallPtr& call,
                 std::string first_message);

}  // namespace tensorlease::daemon
