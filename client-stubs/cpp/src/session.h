// A session with the daemon, which may be resumed after a restart.
//
// It has two kinds of owner. The caller's handles share a SessionKeeper, which keeps the session
// open. Holds share only the Session object, which keeps their memory valid and lets them be
// released, even after it is closed. Nothing that runs on the connection's thread may own a
// SessionKeeper, since closing joins that thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "call_sockets.h"
#include "connection.h"
#include "deadline.h"
#include "fork.h"
#include "lease_allocator.h"
#include "lease_plans.h"
#include "pin_table.h"
#include "tensorlease/client.h"
#include "wire.h"

namespace tensorlease::internal {

// Returns the response in the last frame of a call other than inference, or throws its error.
std::string ReplyOf(v1::Frame frame);

class Session : public std::enable_shared_from_this<Session> {
 public:
  // One attempt. `options.socket` must be set.
  static std::shared_ptr<Session> Open(const ConnectOptions& options, Deadline deadline);
  void Close();

  // Makes a unary call on the connection, and waits for its reply. Sets the request's timeout.
  template <typename Response, typename Message>
  Response Call(std::string_view method, Message& request, Deadline deadline) {
    if constexpr (requires { request.timeout_us(); }) {
      request.set_timeout_us(deadline.TimeoutUs());
    }
    return Parse<Response>(CallForBytes({method, request, deadline}));
  }
  // The connection's thread shows the last frame to `on_arrival` first, or to `on_late` alone if
  // the call has timed out by then.
  std::string CallForBytes(Request request, const Handler& on_arrival = {}, Handler on_late = {});

  // For the calls of a sequence, which a resumed session keeps if this is still in use.
  std::shared_ptr<CallOrder> AddSequence(const std::string& model, const v1::Sequence& key);

  // Whether the daemon no longer knows this session, so that a new one may replace it.
  bool forgotten() const { return forgotten_; }
  // Held while the session is being replaced.
  std::timed_mutex& succession() { return succession_; }

  // Is stopped by Close.
  std::stop_token closing() const { return closing_.get_token(); }
  const Origin& origin() const { return origin_; }
  const std::string& token() const { return opened_.session(); }
  std::uint64_t id() const { return opened_.session_id(); }
  std::uint64_t NextNumber() { return next_number_++; }

  Connection& connection() { return connection_; }
  CallSockets& call_sockets() { return call_sockets_; }
  LeasePlans& plans() { return plans_; }
  PinTable& pins() { return pins_; }
  LeaseAllocator& leases() { return leases_; }

 private:
  explicit Session(const ConnectOptions& options);

  void Handshake(const std::string& socket, Deadline deadline);
  void SendOpenSession();
  v1::Holdings ListHoldings();
  void OnFrame(v1::Frame& frame);
  void OnOpened(const v1::SessionOpened& opened);
  void OnStreamEnd(const Error& cause);
  void OnDisconnected();
  void End(const Error& cause);

  const std::string name_;
  Origin origin_;
  // Until the first answer to OpenSession. After that `opened_` never changes.
  std::optional<std::promise<v1::Frame>> handshake_;
  v1::SessionOpened opened_;
  std::stop_source closing_;
  std::atomic<bool> forgotten_ = false;
  std::timed_mutex succession_;
  std::atomic<std::uint64_t> next_number_ = 1;
  std::mutex sequences_mutex_;
  std::vector<std::weak_ptr<const CallOrder>> sequences_;
  PinTable pins_;
  LeasePlans plans_;
  LeaseAllocator leases_;
  CallSockets call_sockets_;
  // Last, so that its thread stops before the rest goes.
  Connection connection_;
};

}  // namespace tensorlease::internal
