// One stay with the daemon, by one process.
//
// Two things keep it, for two purposes. The caller's handles share a Connection, which keeps the
// session open. Holds share only the Session object, which keeps their memory valid and lets them
// be given back, whether it is open or not. Nothing that runs on the lane's thread may own a
// Connection, since closing joins that thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "catalogue.h"
#include "deadline.h"
#include "direct.h"
#include "fork.h"
#include "lane.h"
#include "leases.h"
#include "ledger.h"
#include "tensorlease/client.h"
#include "wire.h"

namespace tensorlease::internal {

class Session : public std::enable_shared_from_this<Session> {
 public:
  // One attempt. `options.socket` must be set.
  static std::shared_ptr<Session> Open(const ConnectOptions& options);
  void Close();

  // Makes a unary call on the lane, after all earlier ones, and waits for its reply.
  template <typename Response>
  Response Call(std::string_view method, const Message& request) {
    return Parse<Response>(CallForBytes(method, request));
  }

  const Origin& origin() const { return origin_; }
  const std::string& token() const { return opened_.session(); }
  std::uint64_t id() const { return opened_.session_id(); }
  // For requests and for sequences.
  std::uint64_t NextNumber() { return next_number_++; }

  Lane& lane() { return lane_; }
  DirectLines& direct() { return direct_; }
  Catalogue& catalogue() { return catalogue_; }
  Ledger& ledger() { return ledger_; }
  Leases& leases() { return leases_; }

 private:
  explicit Session(const ConnectOptions& options);

  void Handshake(const ConnectOptions& options);
  void OnEvent(const v1::Frame& frame);
  std::string CallForBytes(std::string_view method, const Message& request);

  Origin origin_;
  v1::SessionOpened opened_;
  std::atomic<std::uint64_t> next_number_ = 1;
  Ledger ledger_;
  Catalogue catalogue_;
  Leases leases_;
  DirectLines direct_;
  // Last, so that its thread stops before the rest goes.
  Lane lane_;
};

// What the caller's handles share: the session of whichever process is asking.
class Connection {
 public:
  explicit Connection(ConnectOptions options);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { Close(); }

  // In a forked child, connects anew. Throws after Close.
  std::shared_ptr<Session> session();
  void Close();

 private:
  const ConnectOptions options_;
  // Guarded by ForkMutex. Null once closed.
  std::shared_ptr<Session> session_;
};

// A Model is only a name, so it works in a forked child too.
struct ModelState {
  std::shared_ptr<Connection> connection;
  std::string name;
  std::string version;
};

}  // namespace tensorlease::internal
