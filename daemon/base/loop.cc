#include "base/loop.h"

#include <uv.h>

#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace tensorlease::daemon {
namespace {

TimePoint ClockNow() {
  return std::chrono::time_point_cast<Duration>(std::chrono::steady_clock::now());
}

// A libuv handle and its callback. libuv lets go of a handle only on a later turn of the loop, so
// both live until then, which also lets a callback destroy its own handle.
template <typename Raw, typename Callback = Task>
class Handle {
 public:
  template <typename Init, typename... Args>
  Handle(Callback callback, Init init, uv_loop_t* loop, Args... args)
      : block_(new Block{.callback = std::move(callback)}) {
    Expect(init(loop, &block_->raw, args...) == 0, "libuv accepts a handle");
    block_->raw.data = block_;
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    uv_close(reinterpret_cast<uv_handle_t*>(Get()),
             [](uv_handle_t* closed) { delete static_cast<Block*>(closed->data); });
  }

  Raw* Get() { return &block_->raw; }

  template <typename... Args>
  static void Call(Raw* raw, Args... args) {
    static_cast<Block*>(raw->data)->callback(args...);
  }

 private:
  struct Block {
    Raw raw{};
    Callback callback;
  };
  Block* block_;
};

class DescriptorWatch final : public Watch {
 public:
  DescriptorWatch(uv_loop_t* loop, int descriptor, Function<void(Events)> handler)
      : poll_([this, handler = std::move(handler)](
                  int status, int events) mutable { handler(Translate(status, events)); },
              uv_poll_init, loop, descriptor) {
    Await({.readable = true});
  }

  void Await(Events events) override {
    if (events != std::exchange(awaited_, events)) {
      const int mask = (events.readable ? UV_READABLE : 0) | (events.writable ? UV_WRITABLE : 0);
      uv_poll_start(poll_.Get(), mask, Poll::Call<int, int>);
    }
  }

 private:
  using Poll = Handle<uv_poll_t, Function<void(int, int)>>;

  Events Translate(int status, int events) {
    if (status < 0) {
      // libuv has stopped polling.
      return std::exchange(awaited_, {});
    }
    return {.readable = (events & UV_READABLE) != 0, .writable = (events & UV_WRITABLE) != 0};
  }

  Poll poll_;
  Events awaited_;
};

class SignalWatch final : public Subscription {
 public:
  SignalWatch(uv_loop_t* loop, int signal, Task handler)
      : signal_(std::move(handler), uv_signal_init, loop) {
    const auto on_signal = [](uv_signal_t* raw, int) { Handle<uv_signal_t>::Call(raw); };
    uv_signal_start(signal_.Get(), on_signal, signal);
  }

 private:
  Handle<uv_signal_t> signal_;
};

// All timers, on one libuv timer: a request's timeout then costs no handle of its own.
class Timers {
 public:
  explicit Timers(uv_loop_t* loop) : alarm_([this] { FireDue(); }, uv_timer_init, loop) {}

  // A task may own timers, so each must leave the map before it is destroyed.
  ~Timers() {
    while (!pending_.empty()) {
      const auto removed = pending_.extract(pending_.begin());
    }
  }

  Timer Add(TimePoint due, Task task) {
    auto entry = std::make_unique<Entry>(*this, Key{due, ++last_serial_});
    const auto added = pending_.emplace(entry->key, std::move(task)).first;
    if (added == pending_.begin()) {
      Arm();
    }
    return entry;
  }

 private:
  using Key = std::pair<TimePoint, uint64_t>;

  struct Entry final : Subscription {
    Entry(Timers& owner, Key position) : timers(owner), key(std::move(position)) {}
    ~Entry() override { const auto removed = timers.pending_.extract(key); }
    Timers& timers;
    Key key;
  };

  void Arm() {
    const Duration left = std::max(pending_.begin()->first.first - ClockNow(), Duration(1));
    uv_timer_start(alarm_.Get(), Handle<uv_timer_t>::Call<>,
                   std::chrono::ceil<std::chrono::milliseconds>(left).count(), 0);
  }

  void FireDue() {
    const TimePoint now = ClockNow();
    while (!pending_.empty() && pending_.begin()->first.first <= now) {
      pending_.extract(pending_.begin()).mapped()();
    }
    if (!pending_.empty()) {
      Arm();
    }
  }

  Handle<uv_timer_t> alarm_;
  std::map<Key, Task> pending_;
  uint64_t last_serial_ = 0;
};

// Polls instead of sleeping while a reply is due, for a bounded time. Polling for a slow reply
// takes a core from Triton, so after one the loop does not poll for the next few. That pause
// doubles with each slow reply.
class BusyPoll {
 public:
  BusyPoll(uv_loop_t* loop, Duration limit)
      : limit_(limit), spinner_([this] { Spin(); }, uv_idle_init, loop) {}

  std::unique_ptr<Subscription> Begin() {
    if (limit_ == Duration::zero() || until_) {
      return nullptr;
    }
    if (to_skip_ > 0) {
      --to_skip_;
      return nullptr;
    }
    until_ = ClockNow() + limit_;
    uv_idle_start(spinner_.Get(), Handle<uv_idle_t>::Call<>);
    return std::make_unique<Wait>(*this);
  }

 private:
  struct Wait final : Subscription {
    explicit Wait(BusyPoll& owner) : poll(owner) {}
    ~Wait() override { poll.End(); }
    BusyPoll& poll;
  };

  void Spin() {
    if (ClockNow() > until_) {
      uv_idle_stop(spinner_.Get());
    } else {
      std::this_thread::yield();
    }
  }

  void End() {
    constexpr int kMostSkipped = 1024;
    uv_idle_stop(spinner_.Get());
    if (ClockNow() > std::exchange(until_, std::nullopt)) {
      to_skip_ = penalty_;
      penalty_ = std::min((2 * penalty_) + 1, kMostSkipped);
    } else {
      penalty_ /= 2;
    }
  }

  Duration limit_;
  Handle<uv_idle_t> spinner_;
  std::optional<TimePoint> until_;
  int to_skip_ = 0;
  int penalty_ = 0;
};

class RawLoop {
 public:
  RawLoop() { Expect(uv_loop_init(&raw_) == 0, "libuv starts"); }
  RawLoop(const RawLoop&) = delete;
  RawLoop& operator=(const RawLoop&) = delete;
  ~RawLoop() {
    // One more turn frees the handles that were closed.
    uv_run(&raw_, UV_RUN_NOWAIT);
    uv_loop_close(&raw_);
  }

  uv_loop_t* Get() { return &raw_; }

 private:
  uv_loop_t raw_{};
};

void RunAll(std::vector<Task> tasks) {
  for (Task& task : tasks) {
    std::exchange(task, nullptr)();
  }
}

}  // namespace

struct Loop::State {
  explicit State(Duration poll_limit) : busy_poll(loop.Get(), poll_limit) {}

  void RunPosted() {
    std::unique_lock lock(posted_mutex);
    std::vector<Task> tasks = std::exchange(posted, {});
    lock.unlock();
    RunAll(std::move(tasks));
  }

  void RunQueued() {
    uv_idle_stop(idle.Get());
    RunAll(std::exchange(queued, {}));
  }

  RawLoop loop;
  BusyPoll busy_poll;
  Timers timers{loop.Get()};
  // While it is active, the loop does not sleep.
  Handle<uv_idle_t> idle{[this] { RunQueued(); }, uv_idle_init, loop.Get()};
  Handle<uv_async_t> doorbell{[this] { RunPosted(); }, uv_async_init, loop.Get(),
                              Handle<uv_async_t>::Call<>};
  std::vector<Task> queued;
  uint64_t jobs = 0;
  std::mutex posted_mutex;
  std::vector<Task> posted;
};

Loop::Loop(Duration busy_poll) : state_(std::make_unique<State>(busy_poll)) {}

Loop::~Loop() = default;

void Loop::Run() {
  uv_run(state_->loop.Get(), UV_RUN_DEFAULT);
}

void Loop::Stop() {
  uv_stop(state_->loop.Get());
}

void Loop::Post(Task task) {
  {
    const std::scoped_lock lock(state_->posted_mutex);
    state_->posted.push_back(std::move(task));
  }
  uv_async_send(state_->doorbell.Get());
}

std::unique_ptr<Watch> Loop::WatchDescriptor(int descriptor,
                                             Function<void(Watch::Events)> handler) {
  return std::make_unique<DescriptorWatch>(state_->loop.Get(), descriptor, std::move(handler));
}

std::unique_ptr<Subscription> Loop::WatchSignal(int signal, Task handler) {
  return std::make_unique<SignalWatch>(state_->loop.Get(), signal, std::move(handler));
}

std::unique_ptr<Subscription> Loop::PollForReply() {
  return state_->busy_poll.Begin();
}

bool Loop::Idle() const {
  return state_->jobs == 0 && state_->queued.empty();
}

TimePoint Loop::Now() const {
  return ClockNow();
}

void Loop::Soon(Task task) {
  state_->queued.push_back(std::move(task));
  uv_idle_start(state_->idle.Get(), Handle<uv_idle_t>::Call<>);
}

Timer Loop::After(Duration delay, Task task) {
  return state_->timers.Add(Now() + delay, std::move(task));
}

void Loop::RunOnWorker(Task work, Task then) {
  struct Job {
    uv_work_t request{};
    uint64_t& jobs;
    Task work;
    Task then;
  };
  auto* job = new Job{.jobs = ++state_->jobs, .work = std::move(work), .then = std::move(then)};
  job->request.data = job;
  const auto on_worker = [](uv_work_t* request) { static_cast<Job*>(request->data)->work(); };
  const auto on_loop = [](uv_work_t* request, int) {
    const std::unique_ptr<Job> finished(static_cast<Job*>(request->data));
    --finished->jobs;
    finished->then();
  };
  uv_queue_work(state_->loop.Get(), &job->request, on_worker, on_loop);
}

}  // namespace tensorlease::daemon
