// A client's connection, over gRPC or the lane. On each turn it reads from its socket, advances its
// calls, and writes. A call keeps it in memory after it has closed, but not its buffers.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/loop.h"
#include "broker/api_limits.h"
#include "broker/ids.h"
#include "broker/request/reply_pacer.h"

namespace tensorlease::daemon {

class PeerConnection : public std::enable_shared_from_this<PeerConnection>, Immovable {
 public:
  PeerConnection(Loop& event_loop, Fd accepted, const Caller& peer);
  virtual ~PeerConnection() = default;

  // Runs a turn without reading. It runs handlers, so a handler must use ProceedSoon instead.
  void Proceed();
  void ProceedSoon();
  // Abandons the calls, and then runs `on_closed`. The caller must hold a reference meanwhile.
  virtual void Close();
  // False once it is closed, or is about to be.
  bool IsOpen() const { return watch_ != nullptr; }

  // When a connection holds too much, its next request waits until one of its calls ends. But those
  // calls may be waiting for that very request. So if none ends for a while, the connection counts
  // as stuck: MustWait returns false, and CheckRoom refuses the request.
  bool MustWait(uint64_t most_held_bytes);
  Result<> CheckRoom(uint64_t most_held_bytes) const;
  void NoteFreed();

  // See the matching methods of Server.
  virtual bool HasCalls() const = 0;
  virtual bool IsFlushed() const = 0;
  virtual void Seal() {}
  virtual void SayGoodbye() {}

  Loop& loop;
  // It stays open while any of the calls is open.
  Fd socket;
  // It comes from the kernel, never from the client.
  const Caller caller;
  // The memory that the calls hold.
  Account held;
  const std::shared_ptr<ReplyPacer> replies = std::make_shared<ReplyPacer>(kMaxReplyBytes);
  // The token of the session that this connection last used for Triton's API.
  std::string process_session;
  std::vector<Task> on_closed;

 protected:
  // Receives bytes from the socket, or nullopt at the end of the input.
  virtual void Take(std::optional<std::string_view> bytes) = 0;
  virtual void Advance() = 0;
  // Writes as much as the socket accepts, and tells the watch what to wait for next.
  virtual void Flush() = 0;
  // Frees the buffers too.
  virtual void AbandonCalls() = 0;

  // Closes on a later turn, because closing abandons calls and one may be answering right now.
  void CloseSoon();

  std::unique_ptr<Watch> watch_;

 private:
  bool proceeds_soon_ = false;
  // Set from the first wait until something is freed.
  Timer stuck_timer_;
  bool is_stuck_ = false;
};

}  // namespace tensorlease::daemon
