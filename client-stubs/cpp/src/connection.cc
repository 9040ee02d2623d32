#include "connection.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

thread_local bool serves_a_connection = false;

// A thread inherits its signal mask, and the app's signals are for the app's threads.
std::thread StartWithoutSignals(const std::function<void()>& body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread;
  try {
    thread = std::thread(body);
  } catch (const std::system_error& error) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    throw Refusal(Reason::kLimitExceeded, std::string("cannot start a thread: ") + error.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_setname_np(thread.native_handle(), "tensorlease");
  return thread;
}

}  // namespace

Connection::Connection(std::string path, Duration reconnect_wait, Hooks hooks)
    : path_(std::move(path)),
      reconnect_wait_(reconnect_wait),
      hooks_(std::move(hooks)),
      wakeup_([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }),
      socket_(std::make_unique<Socket>(path_)),
      thread_(StartWithoutSignals([this] { Serve(); })) {}

Connection::~Connection() {
  Stop();
}

std::uint64_t Connection::Start(Request request, Handler handler, CallOptions options) {
  const std::uint64_t number = next_call_++;
  const std::string bytes = request.Encode(number);
  const Deadline deadline = request.deadline();
  Call fresh{.number = number,
             .request = std::move(request),
             .handler = std::make_shared<Handler>(std::move(handler)),
             .options = std::move(options),
             .answer_by = deadline.WithGrace()};
  const std::scoped_lock lock(mutex_);
  if (refusal_) {
    throw Error(*refusal_);
  }
  Call& call = calls_.Add(std::move(fresh));
  if (NextToSend() == &call || call.options.delivery == Delivery::kNowOrNever) {
    Send(call, bytes);
  } else if (!admitted_) {
    KeepForNextDaemon(call);
  }
  CheckBy(call.sent_up_to ? call.answer_by : deadline);
  return number;
}

void Connection::Release(Request request) {
  const std::uint64_t number = next_call_++;
  const std::string bytes = request.Encode(number);
  const std::scoped_lock lock(mutex_);
  if (refusal_ && !socket_) {
    return;
  }
  Call& call =
      calls_.Add({.number = number,
                  .request = std::move(request),
                  .options = {.kind = CallKind::kRelease, .delivery = Delivery::kAtLeastOnce}});
  if (NextToSend() == &call) {
    Send(call, bytes);
  }
}

void Connection::DrainIfStopped() {
  if (std::unique_lock lock(mutex_); stopped_) {
    lock.unlock();
    Drain();
  }
}

void Connection::Cancel(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  Call* const call = calls_.Find(number);
  if (call == nullptr || std::exchange(call->cancelled, true)) {
    return;
  }
  call->answer_by = Earlier(call->answer_by, Deadline(kGrace));
  if (call->sent_up_to) {
    Post(CancelFrame(number));
  }
  CheckBy(call->sent_up_to ? call->answer_by : Deadline(Duration::zero()));
}

void Connection::Credit(std::uint64_t number, std::uint32_t credit) {
  const std::scoped_lock lock(mutex_);
  if (const Call* call = calls_.Find(number); call != nullptr && call->sent_up_to) {
    Post(CreditFrame(number, credit));
  }
}

std::size_t Connection::Count(CallKind kind) {
  const std::scoped_lock lock(mutex_);
  return calls_.Count(kind);
}

void Connection::AwaitAdmission(Deadline deadline, const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  const auto decided = [this] { return admitted_ || refusal_; };
  if (!decided()) {
    const Deadline until = Earlier(deadline, Deadline(reconnect_wait_));
    if (!admission_.wait_until(lock, cancel, until.time(), decided)) {
      throw GaveUpWaiting(cancel.stop_requested(), deadline);
    }
  }
  if (refusal_) {
    throw Error(*refusal_);
  }
}

void Connection::Admit() {
  {
    const std::scoped_lock lock(mutex_);
    admitted_ = ever_admitted_ = true;
    calls_.Sift([](Call& call) {
      call.daemon_by = Deadline();
      return false;
    });
  }
  SendWaiting();
  admission_.notify_all();
}

void Connection::Hold() {
  const std::scoped_lock lock(mutex_);
  admitted_ = false;
}

void Connection::End(const Error& cause) {
  {
    const std::scoped_lock lock(mutex_);
    admitted_ = false;
    refusal_ = refusal_.value_or(cause);
    next_check_ = Deadline(Duration::zero());
  }
  admission_.notify_all();
  GiveUpOverdue();
}

void Connection::HangUp() {
  const std::scoped_lock lock(mutex_);
  if (socket_) {
    socket_->Shutdown();
  }
}

// A Release is never held back. A daemon accepts it even while it shuts down, or after the session.
Call* Connection::NextToSend() {
  if (!socket_ || !outbox_.empty()) {
    return nullptr;
  }
  return calls_.Next(admitted_ ? CallKind::kRequest : CallKind::kRelease);
}

void Connection::Send(Call& call, std::string_view bytes) {
  Post(bytes);
  calls_.MarkSent(call, posted_);
  if (call.cancelled) {
    Post(CancelFrame(call.number));
  }
}

// If the daemon is gone, Post and Flush drop the bytes. The reader finds out, and `written_` then
// tells it which calls never left.
void Connection::Post(std::string_view bytes) {
  posted_ += bytes.size();
  if (!outbox_.empty()) {
    outbox_ += bytes;
    return;
  }
  const std::optional<std::size_t> sent = socket_->Send(bytes);
  written_ += sent.value_or(0);
  if (sent && *sent < bytes.size()) {
    outbox_ = bytes.substr(*sent);
    Wake();
  }
}

void Connection::Flush() {
  const std::string_view unsent = std::string_view(outbox_).substr(outbox_sent_);
  const std::optional<std::size_t> sent = socket_->Send(unsent);
  written_ += sent.value_or(0);
  outbox_sent_ += sent.value_or(unsent.size());
  if (outbox_sent_ > outbox_.size() / 2) {
    outbox_.erase(0, std::exchange(outbox_sent_, 0));
    outbox_.shrink_to_fit();
  }
}

// Later calls are held too, or they would overtake this one.
void Connection::KeepForNextDaemon(Call& call) {
  admitted_ = false;
  calls_.MarkUnsent(call);
  if (call.options.delivery != Delivery::kAtLeastOnce && call.daemon_by.never()) {
    call.daemon_by = Deadline(reconnect_wait_);
  }
  CheckBy(WhyGiveUp(call) ? Deadline(Duration::zero())
                          : Earlier(call.daemon_by, call.request.deadline()));
}

bool Connection::IsForNextDaemon(const Call& call, const v1::Frame& frame) const {
  const bool wanted =
      call.handler || (call.options.delivery == Delivery::kEvenIfGivenUp && !refusal_);
  if (!wanted || call.heard_from || call.options.delivery == Delivery::kNowOrNever) {
    return false;
  }
  // A daemon ends a session's stream, with the cause, before it forgets the session.
  return WasTurnedAway(frame, v1::REASON_SHUTTING_DOWN) ||
         (!admitted_ && WasTurnedAway(frame, v1::REASON_SESSION_UNKNOWN));
}

void Connection::Wake() {
  eventfd_write(wakeup_.number(), 1);
}

// Each task returns when it is next due.
bool Connection::OnOwnThread() {
  return serves_a_connection;
}

void Connection::Serve() {
  serves_a_connection = true;
  while (!stopping_) {
    Deadline due = RunAlarm();
    due = Earlier(due, Redial());
    due = Earlier(due, GiveUpOverdue());
    SendWaiting();
    Turn(due);
  }
}

Deadline Connection::Redial() {
  if (socket_) {
    return {};
  }
  if (const std::scoped_lock lock(mutex_); refusal_) {
    return {};
  }
  if (!next_dial_.passed()) {
    return next_dial_;
  }
  next_dial_ = Deadline(kRetryPause);
  try {
    auto socket = std::make_unique<Socket>(path_);
    const std::scoped_lock lock(mutex_);
    socket_ = std::move(socket);
  } catch (const Error&) {
    return next_dial_;
  }
  hooks_.reconnected();
  return {};
}

// Only the reader sees calls finish, so it also sends the queued ones.
void Connection::SendWaiting() {
  Failures failures;
  std::unique_lock lock(mutex_);
  while (Call* const call = NextToSend()) {
    if (GiveUpIfOverdue(*call, failures)) {
      calls_.Remove(*call);
      continue;
    }
    try {
      call->request.Restamp();
      Send(*call, call->request.Encode(call->number));
    } catch (const Error& error) {
      failures.Add(*call, RefusedFrame(error));
      calls_.Remove(*call);
    }
  }
  lock.unlock();
  failures.Tell();
}

// Waits for the socket once, and does what it then allows.
void Connection::Turn(Deadline until) {
  std::array<pollfd, 2> watched{{{.fd = socket_ ? socket_->descriptor() : -1, .events = POLLIN},
                                 {.fd = wakeup_.number(), .events = POLLIN}}};
  auto& [connection, wakeup] = watched;
  if (const std::scoped_lock lock(mutex_); !outbox_.empty()) {
    connection.events |= POLLOUT;
  }
  poll(watched.data(), watched.size(), until.PollTimeout());

  if (wakeup.revents != 0) {
    eventfd_t ignored = 0;
    eventfd_read(wakeup_.number(), &ignored);
  }
  if ((connection.revents & POLLOUT) != 0) {
    const std::scoped_lock lock(mutex_);
    Flush();
  }
  if ((connection.revents & ~POLLOUT) == 0) {
    return;
  }
  if (!socket_->Receive()) {
    Break(DaemonGone());
    return;
  }
  while (std::optional<v1::Frame> frame = socket_->TakeFrame()) {
    if (frame->call() == 0) {
      // One call will never be answered, and we cannot tell which.
      Break(DaemonGone(frame->error().message()));
      return;
    }
    Dispatch(*frame);
  }
}

void Connection::Dispatch(v1::Frame& frame) {
  std::shared_ptr<Handler> handler;
  {
    const std::scoped_lock lock(mutex_);
    Call* const call = calls_.Find(frame.call());
    if (call == nullptr) {
      return;
    }
    if (IsForNextDaemon(*call, frame)) {
      KeepForNextDaemon(*call);
      return;
    }
    handler = call->handler;
    if (!handler && call->options.on_late && !stopped_) {
      handler = std::make_shared<Handler>(std::move(call->options.on_late));
    }
    call->heard_from = true;
    call->request.QuoteTimeout(frame);
    if (call->options.order) {
      call->options.order->NoteAnswer(frame);
    }
    if (!(call->request.streaming() && frame.has_reply())) {
      calls_.Remove(*call);
    }
  }
  if (handler) {
    (*handler)(frame);
  }
}

void Connection::Break(const Error& cause) {
  Failures failures;
  {
    const std::scoped_lock lock(mutex_);
    calls_.Sift([&](Call& call) {
      const Delivery delivery = call.options.delivery;
      const bool left = call.sent_up_to && *call.sent_up_to <= written_;
      if (delivery == Delivery::kNowOrNever || (delivery == Delivery::kAtMostOnce && left)) {
        failures.Add(call, BrokenFrame(cause));
        return true;
      }
      KeepForNextDaemon(call);
      return false;
    });
    socket_.reset();
    outbox_ = {};
    posted_ = written_ = outbox_sent_ = 0;
    admitted_ = false;
    next_check_ = Deadline(Duration::zero());
    if (!ever_admitted_) {
      refusal_ = refusal_.value_or(cause);
    }
  }
  next_dial_ = Deadline(kRetryPause);
  hooks_.disconnected();
  failures.Tell();
  GiveUpOverdue();
}

void Connection::Stop() {
  if (stopping_.exchange(true)) {
    return;
  }
  Wake();
  thread_.join();
  End(ClientClosed());

  Failures abandoned;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    calls_.Sift([&](Call& call) {
      if (call.handler && call.sent_up_to) {
        Post(CancelFrame(call.number));
      }
      abandoned.Add(call, BrokenFrame(ClosedMidCall()));
      return false;
    });
  }
  abandoned.Tell();
  Drain();
}

// Reads until every call has had its last frame. No handler is left to run by now.
void Connection::Drain() {
  const auto all_answered = [this] {
    const std::scoped_lock lock(mutex_);
    return calls_.empty();
  };
  const std::scoped_lock my_turn(drain_mutex_);
  for (const Deadline deadline(kCloseWait); !all_answered() && !deadline.passed();) {
    SendWaiting();
    Turn(deadline);
  }
}

}  // namespace tensorlease::internal
