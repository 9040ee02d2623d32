// The service over gRPC, with standard health checks, reflection and Triton's own API. The loop
// accepts each connection and hands it over, since gRPC would not say who is calling.
#pragma once

#include <memory>

#include "api/peer.h"
#include "api/router.h"
#include "api/triton/triton_api.h"
#include "base/loop.h"

namespace tensorlease::daemon {

class GrpcServer {
 public:
  GrpcServer(Loop& loop, CompletionThread& completions, const Router& router,
             TritonApi& triton_api);
  // Close must have finished.
  ~GrpcServer();

  void Adopt(const Fd& socket, const Peer& peer);

  // Whether all that was said has been written.
  bool IsFlushed() const;

  // Closes every connection, and abandons their calls. The loop must run until IsClosed.
  void Close();
  bool IsClosed() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorlease::daemon
