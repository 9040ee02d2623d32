// One client's HTTP/2 connection, on nghttp2, and the gRPC calls on it.
//
// The daemon speaks HTTP/2 on the loop itself. gRPC's own server does not identify the calling
// process, and its hand-offs between threads cost more than a small inference.
#pragma once

#include <nghttp2/nghttp2.h>

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "api/transport/grpc/call.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

// Serves our own API, Triton's, and gRPC's standard health checks and reflection.
std::shared_ptr<PeerConnection> ServeGrpc(const Router& router, Fd socket, const Caller& caller);

class GrpcConnection final : public PeerConnection {
 public:
  // `serve` gets each call once its headers have arrived.
  GrpcConnection(Loop& event_loop, Fd accepted, const Caller& peer,
                 Function<void(const GrpcCallPtr&)> serve);

 private:
  friend class GrpcCall;
  struct Callbacks;

  void Take(std::optional<std::string_view> bytes) override;
  void Advance() override;
  void Flush() override;
  void AbandonCalls() override;
  bool HasCalls() const override { return !calls_.empty(); }
  bool IsFlushed() const override;
  void SayGoodbye() override;

  // Opens a flow-control window, of which `left` bytes are unused. Nothing else opens one.
  void TopUp(StreamId stream, int32_t left, int32_t wanted);

  Function<void(const GrpcCallPtr&)> serve_;
  // Null once the connection has closed.
  nghttp2_session* session_ = nullptr;
  std::string unsent_;
  // The memory that is reserved for large messages before they arrive.
  Account arriving_;
  // The calls that wait for such memory, and those that wait because the connection holds too much.
  // The oldest of each is advanced on every turn.
  std::set<StreamId> awaiting_room_;
  std::set<StreamId> awaiting_delivery_;
  std::map<StreamId, GrpcCallPtr> calls_;
  // The calls that have new events, in the order of those events.
  std::vector<GrpcCallPtr> stirred_;
};

}  // namespace tensorlease::daemon
