#include "lane.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <utility>
#include <vector>

#include "messages.h"

namespace tensorlease::internal {
namespace {

// How long closing waits for a daemon that does not answer.
constexpr Duration kDrainLimit = std::chrono::seconds(2);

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

Lane::Lane(const std::string& path)
    : socket_(path),
      wakeup_([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }),
      thread_(StartWithoutSignals([this] { Serve(); })) {}

Lane::~Lane() {
  Stop();
}

std::uint64_t Lane::Start(std::string_view method, const Message& request, Handler handler) {
  return Open(method, request, 0, {.handler = std::make_shared<Handler>(std::move(handler))});
}

std::uint64_t Lane::StartStream(std::string_view method, const Message& request,
                                std::uint32_t window, Handler handler) {
  return Open(method, request, window,
              {.handler = std::make_shared<Handler>(std::move(handler)), .streaming = true});
}

std::uint64_t Lane::Open(std::string_view method, const Message& request, std::uint32_t window,
                         Call call) {
  const std::uint64_t number = next_call_++;
  const std::string bytes = RequestFrame(number, method, request, window);
  const std::scoped_lock lock(mutex_);
  if (refusal_) {
    throw Error(*refusal_);
  }
  calls_.emplace(number, std::move(call));
  Post(bytes);
  return number;
}

void Lane::Notify(std::string_view method, const Message& request) {
  const std::uint64_t number = next_call_++;
  std::unique_lock lock(mutex_);
  if (broken_) {
    return;
  }
  calls_.emplace(number, Call{});
  Post(RequestFrame(number, method, request));
  if (stopped_) {
    lock.unlock();
    Drain();
  }
}

void Lane::Cancel(std::uint64_t call) {
  const std::scoped_lock lock(mutex_);
  if (calls_.contains(call)) {
    Post(CancelFrame(call));
  }
}

void Lane::Credit(std::uint64_t call, std::uint32_t credit) {
  const std::scoped_lock lock(mutex_);
  if (calls_.contains(call)) {
    Post(CreditFrame(call, credit));
  }
}

void Lane::CheckOpen() {
  const std::scoped_lock lock(mutex_);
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

// Post and Flush need `mutex_`. If the daemon is gone they drop the bytes: the reader finds out.
void Lane::Post(std::string_view bytes) {
  if (!outbox_.empty()) {
    outbox_ += bytes;
    return;
  }
  bytes.remove_prefix(socket_.Send(bytes).value_or(bytes.size()));
  if (!bytes.empty()) {
    outbox_ = bytes;
    Wake();
  }
}

void Lane::Flush() {
  const std::string_view unsent = std::string_view(outbox_).substr(outbox_sent_);
  outbox_sent_ += socket_.Send(unsent).value_or(unsent.size());
  if (outbox_sent_ > outbox_.size() / 2) {
    outbox_.erase(0, std::exchange(outbox_sent_, 0));
    outbox_.shrink_to_fit();
  }
}

void Lane::Wake() {
  eventfd_write(wakeup_.number(), 1);
}

void Lane::Serve() {
  while (!stopping_ && !broken_) {
    std::unique_lock lock(mutex_);
    const Deadline alarm = alarm_;
    if (alarm.passed()) {
      alarm_ = Deadline();
      const std::function<void()> ring = std::move(ring_);
      lock.unlock();
      ring();
    } else {
      lock.unlock();
      Turn(alarm);
    }
  }
}

// Waits for the socket once, and does what it then allows.
void Lane::Turn(Deadline until) {
  std::array<pollfd, 2> watched{
      {{.fd = socket_.descriptor(), .events = POLLIN}, {.fd = wakeup_.number(), .events = POLLIN}}};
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
  if ((connection.revents & ~POLLOUT) != 0) {
    if (!socket_.Receive()) {
      Break(DaemonGone());
    }
    while (std::optional<v1::Frame> frame = socket_.TakeFrame()) {
      Dispatch(*frame);
    }
  }
}

void Lane::Dispatch(v1::Frame& frame) {
  if (frame.call() == 0) {
    // Some call will never be answered, and nothing says which.
    Break(DaemonGone(frame.error().message()));
    return;
  }
  std::shared_ptr<Handler> handler;
  {
    const std::scoped_lock lock(mutex_);
    const auto call = calls_.find(frame.call());
    if (call == calls_.end()) {
      return;
    }
    handler = call->second.handler;
    if (!(call->second.streaming && frame.has_reply())) {
      calls_.erase(call);
    }
  }
  if (handler) {
    (*handler)(frame);
  }
}

void Lane::Break(const Error& cause) {
  std::unordered_map<std::uint64_t, Call> calls;
  {
    const std::scoped_lock lock(mutex_);
    broken_ = true;
    refusal_ = refusal_.value_or(cause);
    calls.swap(calls_);
  }
  socket_.Shutdown();
  for (const auto& [number, call] : calls) {
    if (call.handler) {
      v1::Frame frame = BrokenFrame(cause);
      (*call.handler)(frame);
    }
  }
}

void Lane::Stop() {
  if (stopping_.exchange(true)) {
    return;
  }
  Wake();
  thread_.join();

  std::vector<std::shared_ptr<Handler>> abandoned;
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    refusal_ = ClientClosed();
    for (auto& [number, call] : calls_) {
      if (call.handler) {
        abandoned.push_back(std::move(call.handler));
        Post(CancelFrame(number));
      }
    }
  }
  for (const auto& handler : abandoned) {
    v1::Frame frame = BrokenFrame(ClosedMidCall());
    (*handler)(frame);
  }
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
