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
    waiting_.push_back({.work = std::move(work), .then = std::move(then)});
    StartNext();
  }

 private:
  struct Job {
    Task work;
    Task then;
  };

  void StartNext() {
    if (free_ == 0 || waiting_.empty()) {
      return;
    }
    --free_;
    Job job = std::move(waiting_.front());
    waiting_.pop_front();
    inner_.RunOnWorker(std::move(job.work), [this, then = std::move(job.then)]() mutable {
      ++free_;
      StartNext();
      then();
    });
  }

  Scheduler& inner_;
  int free_;
  std::deque<Job> waiting_;
};

}  // namespace tensorlease::daemon
