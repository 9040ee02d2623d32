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

std::string ReplyOf(v1::Frame frame) {
  if (frame.has_error()) {
    // Only a request to a model has an outcome.
    throw WithOutcome(FromWire(frame.error()), Outcome::kNotRun);
  }
  return std::move(*frame.mutable_reply());
}

std::shared_ptr<Session> OpenWhenThere(const ConnectOptions& options, Deadline deadline) {
  while (true) {
    try {
      return Session::Open(options);
    } catch (const Error& error) {
      const bool absent =
          error.reason() == Reason::kDaemonUnavailable || error.reason() == Reason::kShuttingDown;
      if (!absent || deadline.passed()) {
        throw;
      }
    }
    std::this_thread::sleep_for(std::min(kRedialPause, deadline.remaining()));
  }
}

std::shared_ptr<Session> OpenWhenReady(const ConnectOptions& options) {
  const Deadline deadline(options.wait);
  std::shared_ptr<Session> session = OpenWhenThere(options, deadline);
  if (options.wait > Duration::zero()) {
    v1::ReadyRequest request;
    request.set_wait_us(Deadline::Microseconds(deadline.remaining()));
    const auto response = session->Call<v1::ReadyResponse>("Ready", request);
    if (!response.ready()) {
      throw FromWire(response.obstacle());
    }
  }
  return session;
}

}  // namespace

Session::Session(const ConnectOptions& options)
    : catalogue_(*this), leases_(*this, options), direct_(options.socket), lane_(options.socket) {}

std::shared_ptr<Session> Session::Open(const ConnectOptions& options) {
  // A child leaks its parent's session, whose thread it lacks and whose mutexes it cannot trust.
  const std::shared_ptr<Session> session(new Session(options), [](Session* unused) {
    if (!unused->origin_.inherited()) {
      delete unused;
    }
  });
  session->Handshake(options);
  return session;
}

void Session::Handshake(const ConnectOptions& options) {
  v1::OpenSessionRequest request;
  request.set_name(options.name);
  auto first = std::make_shared<std::promise<v1::Frame>>();
  std::future<v1::Frame> answer = first->get_future();
  lane_.StartStream("OpenSession", request, 0, [this, first](v1::Frame& frame) mutable {
    if (first) {
      std::exchange(first, nullptr)->set_value(std::move(frame));
    } else {
      OnEvent(frame);
    }
  });
  if (answer.wait_until(Deadline(kHandshakeLimit).time()) == std::future_status::timeout) {
    throw Refusal(Reason::kDaemonUnavailable, "the tensorlease daemon at " +
                                                  Quoted(options.socket) +
                                                  " does not answer. Is it stopped or hung?");
  }
  opened_ = Parse<v1::OpenSessionResponse>(ReplyOf(answer.get())).opened();
}

void Session::OnEvent(const v1::Frame& frame) {
  v1::OpenSessionResponse event;
  if (!frame.has_reply()) {
    leases_.Close();
  } else if (!event.ParseFromString(frame.reply())) {
    return;
  } else if (event.has_trim()) {
    leases_.Trim();
  } else if (event.has_leases_lost()) {
    leases_.Lose(event.leases_lost());
  }
}

std::string Session::CallForBytes(std::string_view method, const Message& request) {
  auto last = std::make_shared<std::promise<v1::Frame>>();
  std::future<v1::Frame> answer = last->get_future();
  lane_.Start(method, request, [last](v1::Frame& frame) { last->set_value(std::move(frame)); });
  return ReplyOf(answer.get());
}

void Session::Close() {
  if (origin_.inherited()) {
    return;
  }
  direct_.Close();
  lane_.Stop();
  if (!leases_.HasImports()) {
    lane_.Shutdown();
  }
}

Connection::Connection(ConnectOptions options)
    : options_(std::move(options)), session_(OpenWhenReady(options_)) {}

std::shared_ptr<Session> Connection::session() {
  const auto current = [this] {
    const std::scoped_lock lock(ForkMutex());
    if (!session_) {
      throw ClientClosed();
    }
    return session_;
  };
  if (std::shared_ptr<Session> session = current(); !session->origin().inherited()) {
    return session;
  }
  // Another thread may do the same, or close, meanwhile. Then this session is the one dropped.
  std::shared_ptr<Session> fresh = OpenWhenReady(options_);
  if (const std::scoped_lock lock(ForkMutex()); session_ && session_->origin().inherited()) {
    session_.swap(fresh);
  }
  return current();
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
