// One client's socket, and the calls on it.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "api/transport/grpc/call.h"
#include "base/loop.h"

namespace tensorlease::daemon {

class GrpcConnection final : public std::enable_shared_from_this<GrpcConnection>,
                             private Http2Session::Observer {
 public:
  // What all connections of a server share.
  struct Context {
    Loop& loop;
    GrpcCall::Server serve;
    Function<void(GrpcConnection*) const> on_closed;
    std::vector<char> read_buffer = std::vector<char>(kReadBytes);
  };

  GrpcConnection(Context& context, Fd socket, Peer peer);

  // Whether all that was said has been written.
  bool IsFlushed() const;
  bool HasCalls() const { return !calls_.empty(); }
  // Tells the client which calls were never read, so that it may send them to the next daemon.
  void SayGoodbye();
  // Abandons its calls.
  void Close();

  // The rest is for its calls.
  Http2Session& Session() { return session_; }
  void Allow(StreamId stream, size_t bytes);
  // Large messages take turns to arrive. The call is admitted and advanced when it is its turn.
  void AskForRoom(StreamId stream, uint64_t bytes);
  void Flush();
  // Lets the calls act on what has happened. It runs handlers, so it is not for them to call.
  void Proceed();

 private:
  void OnReady(Watch::Events ready);
  void Read();
  void AdmitWaiting();
  bool MayAdmitNext() const;
  void ProceedSoon();
  void CloseSoon();
  GrpcCall* Find(StreamId stream) const;

  void OnOpened(StreamId stream) override;
  void OnHeader(StreamId stream, std::string_view name, std::string_view value) override;
  void OnData(StreamId stream, std::string_view bytes) override;
  void OnFrameEnd(StreamId stream, bool is_last) override;
  void OnClosed(StreamId stream) override;
  Http2Session::Output Fill(StreamId stream, std::span<char> room) override;

  Context& context_;
  Fd socket_;
  Peer peer_;
  // Null once closed.
  std::unique_ptr<Watch> watch_;
  Http2Session session_{*this};
  std::string unsent_;
  bool broken_ = false;
  // Proceed is running, or is about to.
  bool proceeding_ = false;

  Account arriving_;
  // The bytes that each stream needs. The oldest comes first.
  std::map<StreamId, uint64_t> awaiting_room_;
  std::map<StreamId, std::shared_ptr<GrpcCall>> calls_;
  // Those that have something to act on, in the order in which it happened.
  std::vector<std::shared_ptr<GrpcCall>> stirred_;
};

}  // namespace tensorlease::daemon
