// A client's socket, whichever framing it speaks.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string_view>

#include "api/transport/peer.h"
#include "base/loop.h"

namespace tensorlease::daemon {

class Connections;

// Each turn of a connection reads what has come, lets its calls act on that, and writes.
class PeerConnection : public std::enable_shared_from_this<PeerConnection> {
 public:
  PeerConnection(const PeerConnection&) = delete;
  PeerConnection& operator=(const PeerConnection&) = delete;
  virtual ~PeerConnection() = default;

  // A turn without the reading. It runs handlers, so they may only ask for one soon.
  void Proceed();
  void ProceedSoon();

 protected:
  PeerConnection(Connections& owner, Fd socket, Peer peer);

  // Gets nothing once the client has sent its last byte.
  virtual void Take(std::optional<std::string_view> bytes) = 0;
  virtual void Advance() = 0;
  // Writes what the socket takes, and tells the watch what to await next.
  virtual void Flush() = 0;
  virtual void AbandonCalls() = 0;

  // Connections explains these.
  virtual bool HasCalls() const = 0;
  virtual bool IsFlushed() const = 0;
  virtual void Seal() {}
  virtual void SayGoodbye() {}

  virtual void Close();
  // Closing abandons calls, which must not happen in the middle of answering one.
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
  // Whether all that was said has been written and, after Seal, every frame handled.
  bool AreFlushed() const;

  // The lane takes no more bytes, but answers the frames that have come. A client's next write
  // fails, which proves to it that the call never arrived.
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
