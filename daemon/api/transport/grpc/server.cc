#include "api/transport/grpc/server.h"

#include <algorithm>
#include <limits>

#include "api/transport/grpc/health.h"
#include "api/transport/grpc/reflection.h"
#include "base/text.h"

namespace tensorlease::daemon {

GrpcServer::GrpcServer(Loop& loop, const Router& router, TritonApi& triton_api)
    : router_(router),
      triton_api_(triton_api),
      context_{.loop = loop,
               .serve = [this](const std::shared_ptr<GrpcCall>& call) { Serve(call); },
               .on_closed = [this](GrpcConnection* closed) { connections_.erase(closed); }} {}

void GrpcServer::Adopt(Fd socket, const Peer& peer) {
  const auto connection = std::make_shared<GrpcConnection>(context_, std::move(socket), peer);
  connections_.emplace(connection.get(), connection);
  connection->Flush();
}

void GrpcServer::Serve(const std::shared_ptr<GrpcCall>& call) {
  const std::string_view path = call->Path();
  const std::string_view method = path.substr(path.rfind('/') + 1);
  const std::string_view service = path.substr(0, path.size() - method.size());
  if (service == "/tensorlease.v1.TensorLeaseService/") {
    call->Receive(std::bind_front(&GrpcServer::Dispatch, this, method, call));
  } else if (service == "/inference.GRPCInferenceService/") {
    // As Triton has it.
    call->AcceptMessagesUpTo(std::numeric_limits<int32_t>::max());
    triton_api_.Serve(std::string(method), call);
  } else if (service == "/grpc.health.v1.Health/" && (method == "Check" || method == "Watch")) {
    ServeHealth(method, call);
  } else if (path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
             path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
    ServeReflection(call);
  } else {
    call->TurnAway(UnknownMethod(path));
  }
}

void GrpcServer::Dispatch(std::string_view method, const CallPtr& call,
                          std::optional<std::string> request) {
  if (!request) {
    call->TurnAway(MakeError(v1::REASON_INVALID_REQUEST, "the call has no request"));
    return;
  }
  if (!Router::Admit(*call, request->size())) {
    return;
  }
  if (request->size() <= kLargeMessageBytes) {
    Router::Run(call, router_.Parse(method, *request));
    return;
  }
  auto parse = [this, method, bytes = std::move(*request)]() mutable {
    // The bytes are freed on the worker too.
    return router_.Parse(method, std::exchange(bytes, {}));
  };
  context_.loop.Offload(std::move(parse), [call](Result<Router::Request> parsed) {
    if (!call->IsOver()) {
      Router::Run(call, std::move(parsed));
    }
  });
}

bool GrpcServer::IsFlushed() const {
  return std::ranges::all_of(connections_,
                             [](const auto& entry) { return entry.second->IsFlushed(); });
}

bool GrpcServer::HasCalls() const {
  return std::ranges::any_of(connections_,
                             [](const auto& entry) { return entry.second->HasCalls(); });
}

void GrpcServer::Close() {
  while (!connections_.empty()) {
    GrpcConnection& connection = *connections_.begin()->first;
    connection.SayGoodbye();
    connection.Close();
  }
}

}  // namespace tensorlease::daemon
