#include "session.h"

#include <future>
#include <mutex>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// A daemon that is being started on demand accepts connections before it can answer them.
constexpr Duration kOpenWait = std::chrono::seconds(30);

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
      pins_(options.reconnect_wait),
      plans_(*this),
      leases_(*this, options),
      call_sockets_(options.socket),
      connection_(options.socket, options.reconnect_wait,
                  {.disconnected = [this] { OnDisconnected(); },
                   .reconnected = [this] { SendOpenSession(); }}) {}

std::shared_ptr<Session> Session::Open(const ConnectOptions& options, Deadline deadline) {
  // A child leaks its parent's session, since the thread is gone and the mutexes may be locked.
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
  SendOpenSession();
  const Deadline until = Earlier(deadline.WithGrace(), Deadline(kOpenWait));
  if (answer.wait_until(until.time()) == std::future_status::timeout) {
    // Otherwise stopping the connection would wait for this daemon too.
    connection_.HangUp();
    throw Refusal(Reason::kDaemonUnavailable, "the tensorlease daemon at " + Quoted(socket) +
                                                  " does not answer. Is it stopped or hung?");
  }
  ReplyOf(answer.get());
}

void Session::SendOpenSession() {
  v1::OpenSessionRequest request;
  request.set_name(name_);
  if (!token().empty()) {
    request.set_resume(token());
    *request.mutable_keep() = ListHoldings();
  }
  connection_.Start(Request::OpenSession(request), [this](v1::Frame& frame) { OnFrame(frame); },
                    {.delivery = Delivery::kNowOrNever});
}

std::shared_ptr<CallOrder> Session::AddSequence(const std::string& model, const v1::Sequence& key) {
  auto order = std::make_shared<CallOrder>();
  order->sequence.set_model(model);
  *order->sequence.mutable_sequence() = key;
  const std::scoped_lock lock(sequences_mutex_);
  // Sweeping only when the list would grow keeps the cost for each sequence low.
  if (sequences_.size() == sequences_.capacity()) {
    std::erase_if(sequences_, [](const auto& sequence) { return sequence.expired(); });
    sequences_.reserve(2 * sequences_.size());
  }
  sequences_.push_back(order);
  return order;
}

v1::Holdings Session::ListHoldings() {
  v1::Holdings holdings;
  for (const auto& [id, memory] : leases_.granted()) {
    holdings.add_lease_ids(id);
  }
  const std::scoped_lock lock(sequences_mutex_);
  for (const std::weak_ptr<const CallOrder>& sequence : sequences_) {
    if (const std::shared_ptr<const CallOrder> order = sequence.lock()) {
      *holdings.add_sequences() = order->sequence;
    }
  }
  return holdings;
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
  leases_.LoseAllBut(opened);
  pins_.SetDaemonAway(false);
  connection_.Admit();
  call_sockets_.Resume();
}

void Session::OnStreamEnd(const Error& cause) {
  if (closing_.stop_requested()) {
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
      connection_.HangUp();
      break;
    case Reason::kShuttingDown:
      // It still answers the requests that it has, and then hangs up.
      connection_.Hold();
      leases_.Trim();
      break;
    default:
      connection_.HangUp();
  }
}

void Session::OnDisconnected() {
  call_sockets_.Suspend();
  pins_.SetDaemonAway(true);
}

void Session::End(const Error& cause) {
  call_sockets_.Suspend();
  leases_.End(cause);
  connection_.End(cause);
}

std::string Session::CallForBytes(Request request, const Handler& on_arrival, Handler on_late) {
  auto last = std::make_shared<std::promise<v1::Frame>>();
  std::future<v1::Frame> answer = last->get_future();
  connection_.Start(std::move(request),
                    [last, on_arrival](v1::Frame& frame) {
                      if (on_arrival) {
                        on_arrival(frame);
                      }
                      last->set_value(std::move(frame));
                    },
                    {.on_late = std::move(on_late)});
  return ReplyOf(answer.get());
}

void Session::Close() {
  if (origin_.inherited()) {
    return;
  }
  closing_.request_stop();
  call_sockets_.Close();
  leases_.Close();
  connection_.Stop();
  leases_.FinishPutOff();
  if (!leases_.HasImports()) {
    connection_.HangUp();
  }
}

}  // namespace tensorlease::internal
