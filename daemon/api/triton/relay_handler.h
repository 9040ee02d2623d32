// The method "Relay", by which the Python accelerator calls Triton's API in a session of its own.
#pragma once

#include <map>
#include <memory>
#include <tuple>

#include "api/native/placing.h"
#include "api/transport/router.h"
#include "api/triton/relayed_inference.h"
#include "tensorlease/relay/relay.pb.h"

namespace tensorlease::daemon {

class RelayHandler {
 public:
  RelayHandler(Router& router, InferenceContext& context);

 private:
  void Relay(const CallPtr& call, relay::RelayRequest& request);
  void Infer(const CallPtr& call, const Session& session, relay::RelayRequest& request);
  StreamOrder OrderFor(const Session& session, uint64_t stream, const std::string& model);

  InferenceContext& context_;
  Declarations declarations_;
  // By session, stream and model.
  std::map<std::tuple<SessionId, uint64_t, std::string>, std::weak_ptr<SendOrder>> orders_;
};

}  // namespace tensorlease::daemon
