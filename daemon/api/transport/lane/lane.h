// The direct lane: the service in the framing of lane.proto, served on the loop itself.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "api/transport/peer.h"
#include "api/transport/router.h"
#include "base/loop.h"

namespace tensorlease::daemon {

class Lane {
 public:
  Lane(Loop& loop, const Router& router);
  ~Lane();

  void Adopt(Fd socket, const Peer& peer);

  // Takes no more bytes, but answers the frames that have come. A client's next write fails, which
  // proves to it that the call never arrived.
  void Seal();
  // Whether, after Seal, every frame has been handled and every reply written.
  bool IsFlushed() const;

  // Closes every connection, and abandons their calls.
  void Close();

 private:
  class Connection;
  class LaneCall;

  Loop& loop_;
  const Router& router_;
  std::map<Connection*, std::shared_ptr<Connection>> connections_;
  std::vector<char> read_buffer_;
};

}  // namespace tensorlease::daemon
