#include "api/transport/grpc/server.h"

#include <functional>

#include "api/transport/grpc/connection.h"
#include "api/triton/triton_api.h"

namespace tensorlease::daemon {
namespace {

void RunOwnMethod(const Router& router, std::string_view method, const CallPtr& call,
                  std::optional<std::string> request) {
  if (!request) {
    router.TurnAway(*call, method,
                    MakeError(v1::REASON_INVALID_REQUEST, "the call has no request"));
    return;
  }
  const size_t size = request->size();
  if (!router.Admit(*call, method, size)) {
    return;
  }
  auto parse = [&router, method, bytes = std::move(*request)]() mutable {
    // The bytes are freed on the worker too.
    return router.Parse(method, std::exchange(bytes, {}));
  };
  router.Context().loop.OffloadIfLarge(size, std::move(parse),
                                       [&router, method, call](Result<Router::Request> parsed) {
                                         if (!call->IsOver()) {
                                           router.Run(call, method, std::move(parsed));
                                         }
                                       });
}

void ServeByPath(const Router& router, const GrpcCallPtr& call) {
  const std::string_view path = call->Path();
  const std::string_view method = path.substr(path.rfind('/') + 1);
  const std::string_view service = path.substr(0, path.size() - method.size());
  router.CountIfAbandoned(*call, method);
  if (service == "/tensorlease.v1.TensorLeaseService/") {
    call->SetLimits({.held_bytes = kMaxConnectionBytes});
    call->Receive(std::bind_front(RunOwnMethod, std::cref(router), method, call));
  } else if (service == "/inference.GRPCInferenceService/") {
    ServeTritonApi(router.Context(), std::string(method), call);
  } else if (service == "/grpc.health.v1.Health/" && (method == "Check" || method == "Watch")) {
    ServeHealth(method == "Watch", call);
  } else if (path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
             path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
    ServeReflection(call);
  } else {
    call->TurnAway(UnknownMethod(path));
  }
}

}  // namespace

void ServeGrpc(Connections& connections, const Router& router, Fd socket, const Peer& peer) {
  connections.Add(std::make_shared<GrpcConnection>(
      connections, std::move(socket), peer, std::bind_front(ServeByPath, std::cref(router))));
}

}  // namespace tensorlease::daemon
