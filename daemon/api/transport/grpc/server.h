// The service over gRPC, with standard health checks, reflection and Triton's own API.
//
// It speaks HTTP/2 on the loop itself. gRPC's own server would not say who is calling, and takes
// each call on a thread of its own, from which the hand-offs cost more than Triton's whole answer.
#pragma once

#include <map>
#include <memory>

#include "api/transport/grpc/connection.h"
#include "api/transport/router.h"
#include "api/triton/triton_api.h"

namespace tensorlease::daemon {

class GrpcServer {
 public:
  GrpcServer(Loop& loop, const Router& router, TritonApi& triton_api);

  void Adopt(Fd socket, const Peer& peer);

  // Whether all that was said has been written.
  bool IsFlushed() const;
  bool HasCalls() const;

  // Closes every connection, and abandons their calls.
  void Close();

 private:
  void Serve(const std::shared_ptr<GrpcCall>& call);
  void Dispatch(std::string_view method, const CallPtr& call, std::optional<std::string> request);

  const Router& router_;
  TritonApi& triton_api_;
  GrpcConnection::Context context_;
  std::map<GrpcConnection*, std::shared_ptr<GrpcConnection>> connections_;
};

}  // namespace tensorlease::daemon
