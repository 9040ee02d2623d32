#include "lane.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <utility>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// How long closing waits for a daemon that does not answer.
constexpr Duration kDrainLimit = std::chrono::seconds(2);
// The longer the daemon has been away, the less often it is dialled.
constexpr int kPausesPerAbsence = 10;
constexpr Duration kShortestPause = std::chrono::milliseconds(5);
constexpr Duration kLongestPause = std::chrono::milliseconds(250);

int PollTimeout(Deadline until) {
  constexpr double kLongestMs = 3'600'000;
  if (until.never()) {
    return -1;
  }
  return static_cast<int>(std::min(std::ceil(until.remaining().count() * 1000), kLongestMs));
}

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

Lane::Lane(std::string path, Duration reconnect_wait, Hooks hooks)
    : path_(std::move(path)),
      reconnect_wait_(reconnect_wait),
      hooks_(std::move(hooks)),
      wakeup_([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }),
      socket_(std::make_unique<Socket>(path_)),
      thread_(StartWithoutSignals([this] { Serve(); })) {}

Lane::~Lane() {
  Stop();
}

std::uint64_t Lane::Start(Request request, Handler handler, Delivery delivery) {
  const std::uint64_t number = next_call_++;
  const std::string bytes = request.Encode(number);
  Call fresh{.request = std::move(request),
             .handler = std::make_shared<Handler>(std::move(handler)),
             .delivery = delivery};
  const std::scoped_lock lock(mutex_);
  if (refusal_) {
    throw Error(*refusal_);
  }
  Call& call = calls_.emplace(number, std::move(fresh)).first->second;
  if (admitted_ || delivery == Delivery::kNowOrNever) {
    Send(call, bytes);
  } else {
    Shelve(call);
  }
  return number;
}

void Lane::Notify(Request request) {
  const std::uint64_t number = next_call_++;
  const std::string bytes = request.Encode(number);
  Call fresh{.request = std::move(request), .delivery = Delivery::kAtLeastOnce};
  std::unique_lock lock(mutex_);
  if (refusal_ && !socket_) {
    return;
  }
  Call& call = calls_.emplace(number, std::move(fresh)).first->second;
  if (socket_) {
    Send(call, bytes);
  }
  if (stopped_) {
    lock.unlock();
    Drain();
  }
}

void Lane::Cancel(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  const auto call = calls_.find(number);
  if (call == calls_.end()) {
    return;
  }
  call->second.cancelled = true;
  if (call->second.sent_up_to) {
    Post(CancelFrame(number));
  } else {
    Wake();
  }
}

void Lane::Credit(std::uint64_t number, std::uint32_t credit) {
  const std::scoped_lock lock(mutex_);
  if (const auto call = calls_.find(number); call != calls_.end() && call->second.sent_up_to) {
    Post(CreditFrame(number, credit));
  }
}

void Lane::AwaitAdmission(Deadline deadline, const std::stop_token& cancel) {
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

void Lane::SetAlarm(Deadline time, std::function<void()> ring) {
  const std::scoped_lock lock(mutex_);
  alarm_ = time;
  ring_ = std::move(ring);
  Wake();
}

void Lane::Admit() {
  Failures failures;
  {
    const std::scoped_lock lock(mutex_);
    admitted_ = ever_admitted_ = true;
    Sift(calls_, [&](std::uint64_t number, Call& call) {
      if (call.sent_up_to) {
        return false;
      }
      try {
        if (call.cancelled || call.request.deadline().passed()) {
          throw GaveUpWaiting(call.cancelled, call.request.deadline());
        }
        call.request.Restamp();
        Send(call, call.request.Encode(number));
        return false;
      } catch (const Error& error) {
        failures.Add(call, RefusedFrame(error));
        return true;
      }
    });
  }
  admission_.notify_all();
  failures.Tell();
}

void Lane::Hold() {
  const std::scoped_lock lock(mutex_);
  admitted_ = false;
}

void Lane::End(const Error& cause) {
  {
    const std::scoped_lock lock(mutex_);
    admitted_ = false;
    refusal_ = refusal_.value_or(cause);
  }
  admission_.notify_all();
  GiveUpOverdue();
}

void Lane::HangUp() {
  const std::scoped_lock lock(mutex_);
  if (socket_) {
    socket_->Shutdown();
  }
}

void Lane::Send(Call& call, std::string_view bytes) {
  Post(bytes);
  call.sent_up_to = posted_;
}

// If the daemon is gone, Post and Flush drop the bytes. The reader finds out, and `written_` then
// tells it which calls never left.
void Lane::Post(std::string_view bytes) {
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

void Lane::Flush() {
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
void Lane::Shelve(Call& call) {
  admitted_ = false;
  call.sent_up_to.reset();
  if (call.delivery == Delivery::kAtMostOnce && call.patience.never()) {
    call.patience = Deadline(reconnect_wait_);
  }
  Wake();
}

bool Lane::IsForNextDaemon(const Call& call, const v1::Frame& frame) const {
  if (!call.handler || call.heard_from || call.delivery == Delivery::kNowOrNever) {
    return false;
  }
  // A daemon ends a session's stream, with the cause, before it forgets the session.
  return WasTurnedAway(frame, v1::REASON_SHUTTING_DOWN) ||
         (!admitted_ && WasTurnedAway(frame, v1::REASON_SESSION_UNKNOWN));
}

std::optional<Error> Lane::WhyGiveUp(const Call& call) const {
  if (refusal_) {
    return refusal_;
  }
  if (call.cancelled || call.request.deadline().passed() || call.patience.passed()) {
    return GaveUpWaiting(call.cancelled, call.request.deadline());
  }
  return std::nullopt;
}

void Lane::Wake() {
  eventfd_write(wakeup_.number(), 1);
}

// Each duty says when it is next due.
void Lane::Serve() {
  while (!stopping_) {
    Deadline due = RingAlarm();
    due = Earlier(due, Redial());
    Turn(Earlier(due, GiveUpOverdue()));
  }
}

Deadline Lane::RingAlarm() {
  std::unique_lock lock(mutex_);
  if (!alarm_.passed()) {
    return alarm_;
  }
  alarm_ = Deadline();
  const std::function<void()> ring = std::move(ring_);
  lock.unlock();
  ring();
  return {};
}

Deadline Lane::GiveUpOverdue() {
  Deadline due;
  Failures failures;
  if (const std::scoped_lock lock(mutex_); !admitted_) {
    Sift(calls_, [&](std::uint64_t /*number*/, Call& call) {
      if (call.sent_up_to) {
        return false;
      }
      if (const std::optional<Error> why = WhyGiveUp(call)) {
        failures.Add(call, RefusedFrame(*why));
        return true;
      }
      due = Earlier(due, Earlier(call.patience, call.request.deadline()));
      return false;
    });
  }
  failures.Tell();
  return due;
}

Deadline Lane::Redial() {
  if (socket_) {
    return {};
  }
  if (const std::scoped_lock lock(mutex_); refusal_) {
    return {};
  }
  if (!next_dial_.passed()) {
    return next_dial_;
  }
  const Duration away = Clock::now() - broke_at_;
  next_dial_ = Deadline(std::clamp(away / kPausesPerAbsence, kShortestPause, kLongestPause));
  if (!hooks_.may_redial()) {
    return next_dial_;
  }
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

// Waits for the socket once, and does what it then allows.
void Lane::Turn(Deadline until) {
  std::array<pollfd, 2> watched{{{.fd = socket_ ? socket_->descriptor() : -1, .events = POLLIN},
                                 {.fd = wakeup_.number(), .events = POLLIN}}};
  auto& [connection, wakeup] = watched;
  if (const std::scoped_lock lock(mutex_); !outbox_.empty()) {
    connection.events |= POLLOUT;
  }
  poll(watched.data(), watched.size(), PollTimeout(until));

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
      // Some call will never be answered, and nothing says which.
      Break(DaemonGone(frame->error().message()));
      return;
    }
    Dispatch(*frame);
  }
}

void Lane::Dispatch(v1::Frame& frame) {
  std::shared_ptr<Handler> handler;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = calls_.find(frame.call());
    if (found == calls_.end()) {
      return;
    }
    Call& call = found->second;
    if (IsForNextDaemon(call, frame)) {
      Shelve(call);
      return;
    }
    handler = call.handler;
    call.heard_from = true;
    if (!(call.request.streaming() && frame.has_reply())) {
      calls_.erase(found);
    }
  }
  if (handler) {
    (*handler)(frame);
  }
}

void Lane::Break(const Error& cause) {
  Failures failures;
  {
    const std::scoped_lock lock(mutex_);
    Sift(calls_, [&](std::uint64_t /*number*/, Call& call) {
      const bool left = call.sent_up_to && *call.sent_up_to <= written_;
      if (call.delivery == Delivery::kNowOrNever ||
          (call.delivery == Delivery::kAtMostOnce && left)) {
        failures.Add(call, BrokenFrame(cause));
        return true;
      }
      Shelve(call);
      return false;
    });
    socket_.reset();
    outbox_ = {};
    posted_ = written_ = outbox_sent_ = 0;
    admitted_ = false;
    if (!ever_admitted_) {
      refusal_ = refusal_.value_or(cause);
    }
  }
  broke_at_ = Clock::now();
  next_dial_ = Deadline(kShortestPause);
  hooks_.disconnected();
  failures.Tell();
  GiveUpOverdue();
}

void Lane::Stop() {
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
    for (auto& [number, call] : calls_) {
      if (call.handler) {
        abandoned.Add(call, BrokenFrame(ClosedMidCall()));
        Post(CancelFrame(number));
      }
    }
  }
  abandoned.Tell();
  Drain();
}

// Reads until every call has had its last frame. No handler is left to run by now.
void Lane::Drain() {
  const auto all_answered = [this] {
    const std::scoped_lock lock(mutex_);
    return calls_.empty();
  };
  const std::scoped_lock my_turn(drain_mutex_);
  for (const Deadline deadline(kDrainLimit); !all_answered() && !deadline.passed();) {
    Turn(deadline);
  }
}

}  // namespace tensorlease::internal
