// One process's stay with the daemon, and with each next daemon that agrees to resume it.
//
// Two things keep it, for two purposes. The caller's handles share a Connection, which keeps the
// session open. Holds share only the Session object, which keeps their memory valid and lets them
// be given back, whether it is open or not. Nothing that runs on the lane's thread may own a
// Connection, since closing joins that thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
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

// The reply in the last frame of a call that is no request to a model. Throws its error.
std::string ReplyOf(v1::Frame frame);

class Session : public std::enable_shared_from_this<Session> {
 public:
  // One attempt. `options.socket` must be set.
  static std::shared_ptr<Session> Open(const ConnectOptions& options, Deadline deadline);
  void Close();

  // Makes a unary call on the lane, and waits for its reply.
  template <typename Response, typename Message>
  Response Call(std::string_view method, const Message& request) {
    return Parse<Response>(CallForBytes({method, request}));
  }
  // The lane's thread shows the last frame to `on_arrival` first, or to `on_late` alone if the call
  // has timed out by then.
  std::string CallForBytes(Request request, const Handler& on_arrival = {}, Handler on_late = {});

  // Ready has no timeout of its own, so only the library keeps this deadline.
  v1::ReadyResponse AskReady(const v1::ReadyRequest& message, Deadline deadline);

  // Whether a daemon has said that it does not know this session, which another may then replace.
  bool forgotten() const { return forgotten_; }
  // Held by whoever does that.
  std::timed_mutex& succession() { return succession_; }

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

  void Handshake(const std::string& socket, Deadline deadline);
  void Greet();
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
  std::atomic<bool> closing_ = false;
  std::atomic<bool> forgotten_ = false;
  std::timed_mutex succession_;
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

  // Opens another in a forked child, or if the daemon has forgotten the last. Throws after Close.
  std::shared_ptr<Session> session(Deadline deadline = {});

  // Runs `work` in the session, and again in the next if that one's end kept it from running.
  template <typename Work>
  auto InSession(Deadline deadline, const Work& work) {
    while (true) {
      const std::shared_ptr<Session> used = session(deadline);
      try {
        return work(used);
      } catch (const Error& error) {
        if (!used->forgotten() || error.reason() != Reason::kLeaseLost ||
            error.outcome() != Outcome::kNotRun) {
          throw;
        }
      }
    }
  }

  template <typename Response, typename Message>
  Response Call(std::string_view method, Message request) {
    const Deadline deadline = Request(method, request).deadline();
    return InSession(deadline, [&](const std::shared_ptr<Session>& used) {
      if constexpr (requires { request.timeout_us(); }) {
        request.set_timeout_us(deadline.TimeoutUs());
      }
      return used->Call<Response>(method, request);
    });
  }

  void Close();

 private:
  std::shared_ptr<Session> Current();
  void Replace(const std::shared_ptr<Session>& old, std::shared_ptr<Session> fresh);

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
