#include "base/loop.h"

#include <uv.h>

#include <thread>

namespace tensorlease::daemon {
namespace {

template <typename Undo>
class RunsWhenDestroyed final : public Subscription {
 public:
  explicit RunsWhenDestroyed(Undo undo) : undo_(std::move(undo)) {}
  ~RunsWhenDestroyed() override { undo_(); }

 private:
  Undo undo_;
};

template <typename Undo>
std::unique_ptr<Subscription> WhenDestroyed(Undo undo) {
  return std::make_unique<RunsWhenDestroyed<Undo>>(std::move(undo));
}

void CloseHandle(void* handle, uv_close_cb then = nullptr) {
  uv_close(static_cast<uv_handle_t*>(handle), then);
}

// libuv lets go of a handle only on a later turn of the loop. So the handle and its handler live
// until then, which also lets a handler destroy its own watch.
template <typename Owner>
void CloseAndDelete(Owner* owner) {
  CloseHandle(&owner->handle, [](uv_handle_t* done) { delete static_cast<Owner*>(done->data); });
}

Loop& LoopOf(const auto* handle) {
  return *static_cast<Loop*>(handle->loop->data);
}

void RunAll(std::vector<Task> tasks) {
  for (Task& task : tasks) {
    std::exchange(task, nullptr)();
  }
}

}  // namespace

struct Watch::Poll {
  uv_poll_t handle{.data = this};
  Function<void(Events)> handler;
  Events awaited;
};

Watch::~Watch() {
  CloseAndDelete(poll_);
}

void Watch::Await(Events events) {
  const auto on_ready = [](uv_poll_t* handle, int status, int mask) {
    Poll& poll = *static_cast<Poll*>(handle->data);
    const Events ready = {.readable = (mask & UV_READABLE) != 0,
                          .writable = (mask & UV_WRITABLE) != 0};
    // After an error, libuv has stopped polling.
    poll.handler(status < 0 ? std::exchange(poll.awaited, {}) : ready);
  };
  if (events != std::exchange(poll_->awaited, events)) {
    const int mask = (events.readable ? UV_READABLE : 0) | (events.writable ? UV_WRITABLE : 0);
    uv_poll_start(&poll_->handle, mask, on_ready);
  }
}

Loop::Loop(Duration busy_poll)
    : loop_(std::make_unique<uv_loop_t>()),
      alarm_(std::make_unique<uv_timer_t>()),
      idle_(std::make_unique<uv_idle_t>()),
      doorbell_(std::make_unique<uv_async_t>()),
      poll_limit_(busy_poll) {
  const auto on_post = [](uv_async_t* doorbell) { LoopOf(doorbell).RunPosted(); };
  Expect(uv_loop_init(loop_.get()) == 0 && uv_timer_init(loop_.get(), alarm_.get()) == 0 &&
             uv_idle_init(loop_.get(), idle_.get()) == 0 &&
             uv_async_init(loop_.get(), doorbell_.get(), on_post) == 0,
         "libuv starts");
  loop_->data = this;
}

Loop::~Loop() {
  posted_.clear();
  queued_.clear();
  // A task may own timers, so each must leave the map before it is destroyed.
  while (!timers_.empty()) {
    const auto removed = timers_.extract(timers_.begin());
  }
  CloseHandle(alarm_.get());
  CloseHandle(idle_.get());
  CloseHandle(doorbell_.get());
  // One more turn lets go of the handles that were closed.
  uv_run(loop_.get(), UV_RUN_NOWAIT);
  uv_loop_close(loop_.get());
}

void Loop::Run() {
  uv_run(loop_.get(), UV_RUN_DEFAULT);
}

void Loop::Stop() {
  uv_stop(loop_.get());
}

TimePoint Loop::Now() const {
  return std::chrono::time_point_cast<Duration>(std::chrono::steady_clock::now());
}

void Loop::Post(Task task) {
  {
    const std::scoped_lock lock(posted_mutex_);
    posted_.push_back(std::move(task));
  }
  uv_async_send(doorbell_.get());
}

void Loop::RunPosted() {
  std::unique_lock lock(posted_mutex_);
  std::vector<Task> tasks = std::exchange(posted_, {});
  lock.unlock();
  RunAll(std::move(tasks));
}

void Loop::Soon(Task task) {
  queued_.push_back(std::move(task));
  StayAwake();
}

void Loop::StayAwake() {
  uv_idle_start(idle_.get(), [](uv_idle_t* idle) { LoopOf(idle).RunQueued(); });
}

void Loop::RunQueued() {
  RunAll(std::exchange(queued_, {}));
  if (poll_until_ && Now() <= *poll_until_) {
    std::this_thread::yield();
  } else if (queued_.empty()) {
    uv_idle_stop(idle_.get());
  }
}

// Polling for a slow reply takes a core from Triton, so after one the loop does not poll for the
// next few. That pause doubles with each slow reply.
std::unique_ptr<Subscription> Loop::PollForReply() {
  if (poll_limit_ == Duration::zero() || poll_until_) {
    return nullptr;
  }
  if (polls_to_skip_ > 0) {
    --polls_to_skip_;
    return nullptr;
  }
  poll_until_ = Now() + poll_limit_;
  StayAwake();
  return WhenDestroyed([this] {
    constexpr int kLongestPause = 1024;
    if (Now() > std::exchange(poll_until_, std::nullopt)) {
      polls_to_skip_ = next_pause_;
      next_pause_ = std::min((2 * next_pause_) + 1, kLongestPause);
    } else {
      next_pause_ /= 2;
    }
  });
}

Timer Loop::After(Duration delay, Task task) {
  const TimerKey key = {Now() + delay, ++timers_made_};
  timers_.emplace(key, std::move(task));
  if (timers_.begin()->first == key) {
    SetAlarm();
  }
  return WhenDestroyed([this, key] { const auto removed = timers_.extract(key); });
}

void Loop::SetAlarm() {
  const auto on_alarm = [](uv_timer_t* alarm) { LoopOf(alarm).RunDueTimers(); };
  const Duration left = std::max(timers_.begin()->first.first - Now(), Duration(1));
  const auto rounded_up = std::chrono::ceil<std::chrono::milliseconds>(left);
  uv_timer_start(alarm_.get(), on_alarm, rounded_up.count(), 0);
}

void Loop::RunDueTimers() {
  const TimePoint now = Now();
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    timers_.extract(timers_.begin()).mapped()();
  }
  if (!timers_.empty()) {
    SetAlarm();
  }
}

std::unique_ptr<Watch> Loop::WatchDescriptor(int descriptor,
                                             Function<void(Watch::Events)> handler) {
  auto* poll = new Watch::Poll{.handler = std::move(handler)};
  Expect(uv_poll_init(loop_.get(), &poll->handle, descriptor) == 0, "libuv can poll");
  auto watch = std::make_unique<Watch>(poll);
  watch->Await({.readable = true});
  return watch;
}

std::unique_ptr<Subscription> Loop::WatchSignal(int signal, Task handler) {
  struct Signal {
    uv_signal_t handle{.data = this};
    Task handler;
  };
  auto* watch = new Signal{.handler = std::move(handler)};
  Expect(uv_signal_init(loop_.get(), &watch->handle) == 0, "libuv can watch signals");
  const auto on_signal = [](uv_signal_t* got, int) { static_cast<Signal*>(got->data)->handler(); };
  uv_signal_start(&watch->handle, on_signal, signal);
  return WhenDestroyed([watch] { CloseAndDelete(watch); });
}

void Loop::RunOnWorker(Task work, Task then) {
  struct Job {
    uv_work_t request{.data = this};
    Task work;
    Task then;
  };
  const auto on_worker = [](uv_work_t* request) { static_cast<Job*>(request->data)->work(); };
  const auto on_loop = [](uv_work_t* request, int) {
    const std::unique_ptr<Job> finished(static_cast<Job*>(request->data));
    --LoopOf(request).jobs_;
    finished->then();
  };
  ++jobs_;
  auto* job = new Job{.work = std::move(work), .then = std::move(then)};
  uv_queue_work(loop_.get(), &job->request, on_worker, on_loop);
}

}  // namespace tensorlease::daemon
