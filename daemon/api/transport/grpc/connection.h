// One client's HTTP/2 connection, on nghttp2, and the calls on it.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "api/transport/connection.h"
#include "api/transport/grpc/call.h"

struct nghttp2_session;

namespace tensorlease::daemon {

class GrpcConnection final : public PeerConnection {
 public:
  GrpcConnection(Connections& owner, Fd socket, Peer peer, GrpcCall::Server serve);
  ~GrpcConnection() override;

  // The rest is for its calls.

  // Sends the headers of a response, whose body and trailers then come from the call's Fill. With
  // `only_trailers`, it has no body.
  void Respond(StreamId stream, const Headers* only_trailers);
  // The call has more for Fill.
  void Resume(StreamId stream);
  // Lets the client send about this much more. A stream gets no room that it is not given here.
  void Allow(StreamId stream, size_t bytes);

  // Calls wait in two lines, the oldest first, and are advanced when their turn may have come.
  // A large message waits for room before it may arrive.
  std::optional<Charge> TakeRoom(StreamId stream, uint64_t bytes);
  // A whole one waits while the connection holds too much.
  bool MayDeliver(StreamId stream, uint64_t most_held_bytes);
  // The call waits no longer, and has given back its room.
  void LeaveLines(StreamId stream);

 private:
  struct Callbacks;

  void Take(std::optional<std::string_view> bytes) override;
  void Advance() override;
  void Flush() override;
  void AbandonCalls() override;
  bool HasCalls() const override { return !calls_.empty(); }
  bool IsFlushed() const override;
  void SayGoodbye() override;

  void AdvanceLine(const std::set<StreamId>& line);
  void TopUp(StreamId stream, int32_t left, int32_t wanted);

  GrpcCall::Server serve_;
  nghttp2_session* session_ = nullptr;
  std::string unsent_;
  Account arriving_;
  std::set<StreamId> awaiting_room_;
  std::set<StreamId> awaiting_delivery_;
  std::map<StreamId, GrpcCallPtr> calls_;
  // Those that have something to act on, in the order in which it happened.
  std::vector<GrpcCallPtr> stirred_;
};

}  // namespace tensorlease::daemon
