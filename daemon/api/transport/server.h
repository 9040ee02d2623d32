// Accepts connections on the daemon's two sockets, and owns them until they close.
#pragma once

#include <list>
#include <memory>
#include <set>

#include "api/context.h"
#include "api/transport/listener.h"
#include "api/transport/router.h"

namespace tensorlease::daemon {

class Server {
 public:
  explicit Server(const Router& router) : router_(router) {}

  void Listen(ListeningSocket main, ListeningSocket lane);
  void StopListening() { listeners_.clear(); }

  bool HasCalls() const;
  // Whether all responses have been written and, after Seal, all received frames handled.
  bool IsFlushed() const;

  // Stops accepting bytes on the lane, but answers the frames already received. A client's next
  // write fails, so it knows that the call never arrived.
  void Seal();
  // Tells gRPC clients which calls were never read, so that they may send those to the next daemon.
  // Then closes every connection, and abandons their calls.
  void Close();

 private:
  using Framing = std::shared_ptr<PeerConnection>(const Router&, Fd socket, const Caller&);

  void Accept(Framing* framing, Fd socket);
  void KeepBriefly(const std::shared_ptr<PeerConnection>& connection);

  const Router& router_;
  Loop& loop_ = router_.Context().loop;
  std::set<std::shared_ptr<PeerConnection>> open_;
  // The connections that came when no descriptor was left for sessions, oldest first.
  std::list<std::shared_ptr<PeerConnection>> brief_;
  TimePoint next_warning_;
  std::list<Listener> listeners_;
};

}  // namespace tensorlease::daemon
