#pragma once

#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// A scheduler in which nothing happens until the test says so.
class ManualScheduler final : public Scheduler {
 public:
  TimePoint Now() const override { return now_; }
  void Soon(Task task) override { queued_.push_back(std::move(task)); }

  Timer After(Duration delay, Task task) override {
    const Key key = {now_ + delay, ++last_timer_};
    timers_.emplace(key, std::move(task));
    return std::make_unique<Cancellation>(*this, key);
  }

  // The work and its sequel are separate events, since others may come between them.
  void RunOnWorker(Task work, Task then) override {
    events.emplace_back([this, work = std::move(work), then = std::move(then)]() mutable {
      work();
      events.emplace_back([work = std::move(work), then = std::move(then)]() mutable { then(); });
    });
  }

  bool HasQueued() const { return !queued_.empty(); }

  void RunQueued() {
    for (Task& task : std::exchange(queued_, {})) {
      std::exchange(task, nullptr)();
    }
  }

  void RunEvent(size_t index) {
    Task event = std::move(events.at(index));
    events.erase(events.begin() + static_cast<ptrdiff_t>(index));
    event();
  }

  // Runs everything that is due, in order.
  void Settle() {
    while (HasQueued() || !events.empty()) {
      HasQueued() ? RunQueued() : RunEvent(0);
    }
  }

  void Advance(Duration delay) {
    now_ += delay;
    while (!timers_.empty() && timers_.begin()->first.first <= now_) {
      timers_.extract(timers_.begin()).mapped()();
    }
  }

  // What other threads and processes have yet to do. These may happen in any order.
  std::deque<Task> events;

 private:
  using Key = std::pair<TimePoint, uint64_t>;

  struct Cancellation final : Subscription {
    Cancellation(ManualScheduler& owner, Key timer) : scheduler(owner), key(std::move(timer)) {}
    ~Cancellation() override { const auto removed = scheduler.timers_.extract(key); }
    ManualScheduler& scheduler;
    Key key;
  };

  TimePoint now_;
  std::vector<Task> queued_;
  std::map<Key, Task> timers_;
  uint64_t last_timer_ = 0;
};

}  // namespace tensorlease::daemon
