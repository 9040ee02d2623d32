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

  // The remaining public methods are for GrpcCall.

  // Sends the headers of a response, whose body and trailers then come from the call's Fill. With
  // `only_trailers`, it has no body.
  void Respond(StreamId stream, const Headers* only_trailers);
  // Says that the call's Fill has more bytes.
  void Resume(StreamId stream);
  // Lets the client send about this many more bytes. Nothing else opens a stream's window.
  void Allow(StreamId stream, size_t bytes);

  // Reserves memory for a large message before it arrives. If there is none, the call is queued,
  // oldest first, and is advanced again when its turn may have come.
  std::optional<Charge> TakeRoom(StreamId stream, uint64_t bytes);
  // Queues the call in the same way, and returns false, while the connection holds too much.
  bool MayDeliver(StreamId stream, uint64_t most_held_bytes);
  // Removes the call from both queues, after it has released its memory.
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
  // The calls that have new events, in the order of those events.
  std::vector<GrpcCallPtr> stirred_;
};

}  // namespace tensorlease::daemon
