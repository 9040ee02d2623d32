#pragma once

#include <deque>
#include <utility>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// A scheduler that limits how many workers of another scheduler it uses. A GPU driver can stall for
// seconds, and host leases must still find a worker then.
class Throttle final : public Scheduler {
 public:
  Throttle(Scheduler& inner, int most_running) : inner_(inner), free_(most_running) {}

  TimePoint Now() const override { return inner_.Now(); }
  void Soon(Task task) override { inner_.Soon(std::move(task)); }
  Timer After(Duration delay, Task task) override { return inner_.After(delay, std::move(task)); }

  void RunOnWorker(Task work, Task then) override {
    if (free_ == 0) {
      waiting_.emplace_back(std::move(work), std::move(then));
      return;
    }
    --free_;
    inner_.RunOnWorker(std::move(work), [this, then = std::move(then)]() mutable {
      ++free_;
      if (!waiting_.empty()) {
        RunOnWorker(std::move(waiting_.front().first), std::move(waiting_.front().second));
        waiting_.pop_front();
      }
      then();
    });
  }

 private:
  Scheduler& inner_;
  int free_;
  std::deque<std::pair<Task, Task>> waiting_;
};

}  // namespace tensorlease::daemon
