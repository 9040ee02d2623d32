#include "session.h"

#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// A daemon that is being started on demand accepts connections before it can answer them.
constexpr Duration kHandshakeLimit = std::chrono::seconds(30);
constexpr Duration kRedialPause = std::chrono::milliseconds(20);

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
    std::this_thread::sleep_for(std::min(kRedialPause, dial_by.remaining()));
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
    const v1::ReadyResponse response = session->AskReady(message, deadline);
    if (!response.ready()) {
      throw FromWire(response.obstacle());
    }
  }
  return session;
}

}  // namespace

std::string ReplyOf(v1::Frame frame) {
  if (frame.has_error()) {
    // The daemon gives an outcome only to a request to a model.
    const Error error = FromWire(frame.error());
    throw error.reason() == Reason::kDaemonUnavailable ? error
                                                       : WithOutcome(error, Outcome::kNotRun);
  }
  return std::move(*frame.mutable_reply());
}

Session::Session(const ConnectOptions& options)
    : name_(options.name),
      ledger_(options.reconnect_wait),
      catalogue_(*this),
      leases_(*this, options),
      direct_(options.socket),
      lane_(options.socket, options.reconnect_wait,
            {.disconnected = [this] { OnDisconnected(); },
             // A direct call's reply may bring leases, which must be known before resuming.
             .may_redial = [this] { return direct_.IsQuiet(); },
             .reconnected = [this] { Greet(); }}) {}

std::shared_ptr<Session> Session::Open(const ConnectOptions& options, Deadline deadline) {
  // A child leaks its parent's session, whose thread it lacks and whose mutexes it cannot trust.
  const std::shared_ptr<Session> session(new Session(options), [](Session* unused) {
    if (!unused->origin_.inherited()) {
      delete unused;
    }
  });
  session->Handshake(options.socket, deadline);
  return session;
}

void Session::Handshake(const std::string& socket, Deadline deadline) {
  std::future<v1::Frame> answer = handshake_.emplace().get_future();
  Greet();
  const Deadline until = Earlier(deadline.WithGrace(), Deadline(kHandshakeLimit));
  if (answer.wait_until(until.time()) == std::future_status::timeout) {
    // Otherwise stopping the lane would wait for this daemon too.
    lane_.HangUp();
    throw Refusal(Reason::kDaemonUnavailable, "the tensorlease daemon at " + Quoted(socket) +
                                                  " does not answer. Is it stopped or hung?");
  }
  ReplyOf(answer.get());
}

void Session::Greet() {
  v1::OpenSessionRequest request;
  request.set_name(name_);
  request.set_resume(token());
  lane_.Start(Request::OpenSession(request), [this](v1::Frame& frame) { OnFrame(frame); },
              {.delivery = Delivery::kNowOrNever});
}

void Session::OnFrame(v1::Frame& frame) {
  v1::OpenSessionResponse event;
  if (!frame.has_reply()) {
    OnStreamEnd(FromWire(frame.error()));
  } else if (!event.ParseFromString(frame.reply())) {
    return;
  } else if (event.has_opened()) {
    OnOpened(event.opened());
  } else if (event.has_trim()) {
    leases_.Trim();
  } else if (event.has_leases_lost()) {
    leases_.Lose(event.leases_lost());
  }
  if (auto handshake = std::exchange(handshake_, std::nullopt)) {
    handshake->set_value(std::move(frame));
  }
}

void Session::OnOpened(const v1::SessionOpened& opened) {
  if (handshake_) {
    opened_ = opened;
  }
  leases_.Reconcile(opened);
  ledger_.SetDaemonAway(false);
  lane_.Admit();
  direct_.Resume();
}

void Session::OnStreamEnd(const Error& cause) {
  if (closing_) {
    return;
  }
  switch (cause.reason()) {
    case Reason::kRevoked:
      End(WithOutcome(cause, Outcome::kNotRun));
      break;
    case Reason::kSessionUnknown:
      forgotten_ = true;
      End(Refusal(Reason::kLeaseLost,
                  "the daemon was stopped and started, and the leases from before are lost. The "
                  "client goes on in a new session: lease anew."));
      lane_.HangUp();
      break;
    case Reason::kShuttingDown:
      // It still answers the requests that it has, and then hangs up.
      lane_.Hold();
      leases_.Trim();
      break;
    default:
      lane_.HangUp();
  }
}

void Session::OnDisconnected() {
  direct_.Suspend();
  ledger_.SetDaemonAway(true);
}

void Session::End(const Error& cause) {
  direct_.Suspend();
  leases_.End(cause);
  lane_.End(cause);
}

std::string Session::CallForBytes(Request request, const Handler& on_arrival, Handler on_late) {
  auto last = std::make_shared<std::promise<v1::Frame>>();
  std::future<v1::Frame> answer = last->get_future();
  lane_.Start(std::move(request),
              [last, on_arrival](v1::Frame& frame) {
                if (on_arrival) {
                  on_arrival(frame);
                }
                last->set_value(std::move(frame));
              },
              {.on_late = std::move(on_late)});
  return ReplyOf(answer.get());
}

v1::ReadyResponse Session::AskReady(const v1::ReadyRequest& message, Deadline deadline) {
  Request request("Ready", message);
  request.set_deadline(deadline);
  return Parse<v1::ReadyResponse>(CallForBytes(std::move(request)));
}

void Session::Close() {
  if (origin_.inherited()) {
    return;
  }
  closing_ = true;
  direct_.Close();
  leases_.Close();
  lane_.Stop();
  if (!leases_.HasImports()) {
    lane_.HangUp();
  }
}

Connection::Connection(ConnectOptions options)
    : options_(std::move(options)),
      session_(OpenWhenReady(options_, Duration::zero(), DeadlineForWait(options_.wait))) {}

std::shared_ptr<Session> Connection::session(Deadline deadline) {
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

std::shared_ptr<Session> Connection::Current() {
  const std::scoped_lock lock(ForkMutex());
  if (!session_) {
    throw ClientClosed();
  }
  return session_;
}

// Another thread may have done the same, or closed, meanwhile. Then `fresh` is the one dropped.
void Connection::Replace(const std::shared_ptr<Session>& old, std::shared_ptr<Session> fresh) {
  if (const std::scoped_lock lock(ForkMutex()); session_ == old) {
    session_.swap(fresh);
  }
  fresh->Close();
}

void Connection::Close() {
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
