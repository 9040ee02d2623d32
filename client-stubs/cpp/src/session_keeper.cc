#include "session_keeper.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// Dials until `dial_by`. `deadline` is that of the call which needs the session.
std::shared_ptr<Session> OpenWhenThere(const ConnectOptions& options, Deadline dial_by,
                                       Deadline deadline) {
  dial_by = Earlier(dial_by, deadline);
  while (true) {
    try {
      return Session::Open(options, deadline);
    } catch (const Error& error) {
      const bool absent =
          error.reason() == Reason::kDaemonUnavailable || error.reason() == Reason::kShuttingDown;
      if (absent && deadline.passed()) {
        throw GaveUpWaiting(/*cancelled=*/false, deadline);
      }
      if (!absent || dial_by.passed()) {
        throw WithOutcome(error, Outcome::kNotRun);
      }
    }
    std::this_thread::sleep_for(std::min(kRetryPause, dial_by.remaining()));
  }
}

std::shared_ptr<Session> OpenWhenReady(const ConnectOptions& options, Duration least_wait,
                                       Deadline deadline) {
  const Deadline ready_by(options.wait);
  std::shared_ptr<Session> session =
      OpenWhenThere(options, Deadline(std::max(options.wait, least_wait)), deadline);
  if (options.wait > Duration::zero()) {
    v1::ReadyRequest message;
    message.set_wait_us(Deadline::Microseconds(ready_by.remaining()));
    const auto response = session->Call<v1::ReadyResponse>("Ready", message, deadline);
    if (!response.ready()) {
      throw FromWire(response.obstacle());
    }
  }
  return session;
}

}  // namespace

SessionKeeper::SessionKeeper(ConnectOptions options)
    : options_(std::move(options)),
      session_(OpenWhenReady(options_, Duration::zero(), DeadlineForWait(options_.wait))) {}

std::shared_ptr<Session> SessionKeeper::session(Deadline deadline) {
  std::shared_ptr<Session> last = Current();
  const bool inherited = last->origin().inherited();
  if (!inherited && !last->forgotten()) {
    return last;
  }
  if (inherited) {
    Replace(last, OpenWhenReady(options_, options_.reconnect_wait, deadline));
    return Current();
  }
  const Deadline dial_by(options_.reconnect_wait);
  const std::unique_lock lock(last->succession(), deadline.time());
  if (!lock) {
    throw GaveUpWaiting(/*cancelled=*/false, deadline);
  }
  if (Current() == last) {
    Replace(last, OpenWhenThere(options_, dial_by, deadline));
  }
  return Current();
}

std::shared_ptr<Session> SessionKeeper::Current() {
  const std::scoped_lock lock(ForkMutex());
  if (!session_) {
    throw ClientClosed();
  }
  return session_;
}

// Another thread may have done the same, or closed, meanwhile. Then `fresh` is the one dropped.
void SessionKeeper::Replace(const std::shared_ptr<Session>& old, std::shared_ptr<Session> fresh) {
  if (const std::scoped_lock lock(ForkMutex()); session_ == old) {
    session_.swap(fresh);
  }
  fresh->Close();
}

void SessionKeeper::Close() {
  std::shared_ptr<Session> session;
  {
    const std::scoped_lock lock(ForkMutex());
    session.swap(session_);
  }
  if (session) {
    session->Close();
  }
}

}  // namespace tensorlease::internal
