// A client's connection, over gRPC or the lane.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string_view>

#include "api/transport/peer.h"
#include "base/loop.h"

namespace tensorlease::daemon {

class Connections;

// On each turn, a connection reads from its socket, advances its calls, and writes.
class PeerConnection : public std::enable_shared_from_this<PeerConnection> {
 public:
  PeerConnection(const PeerConnection&) = delete;
  PeerConnection& operator=(const PeerConnection&) = delete;
  virtual ~PeerConnection() = default;

  // Runs a turn without reading. It runs handlers, so a handler must use ProceedSoon instead.
  void Proceed();
  void ProceedSoon();

 protected:
  PeerConnection(Connections& owner, Fd socket, Peer peer);

  // Receives bytes from the socket, or nullopt at the end of the input.
  virtual void Take(std::optional<std::string_view> bytes) = 0;
  virtual void Advance() = 0;
  // Writes as much as the socket accepts, and tells the watch what to wait for next.
  virtual void Flush() = 0;
  virtual void AbandonCalls() = 0;

  // See the matching methods of Connections.
  virtual bool HasCalls() const = 0;
  virtual bool IsFlushed() const = 0;
  virtual void Seal() {}
  virtual void SayGoodbye() {}

  virtual void Close();
  // Closes on a later turn, because closing abandons calls and one may be answering right now.
  void CloseSoon();

  Loop& loop_;
  Fd socket_;
  Peer peer_;
  // Null once it is closed, or is about to be.
  std::unique_ptr<Watch> watch_;

 private:
  friend class Connections;

  Connections& owner_;
  bool proceeds_soon_ = false;
};

// Owns connections until they close.
class Connections {
 public:
  explicit Connections(Loop& loop) : loop_(loop) {}

  void Add(const std::shared_ptr<PeerConnection>& connection);

  bool HaveCalls() const;
  // Whether all responses have been written and, after Seal, all received frames handled.
  bool AreFlushed() const;

  // Stops accepting bytes on the lane, but answers the frames already received. A client's next
  // write fails, so it knows that the call never arrived.
  void Seal();
  // Tells gRPC clients which calls were never read, so that they may send those to the next daemon.
  // Then closes every connection, and abandons their calls.
  void Close();

 private:
  friend class PeerConnection;

  Loop& loop_;
  std::set<std::shared_ptr<PeerConnection>> open_;
};

}  // namespace tensorlease::daemon
