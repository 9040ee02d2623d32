// The daemon's event loop, on libuv. The thread that runs it owns all state; other threads only
// Post to it.
#pragma once

#include <cstdint>
#include <memory>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// Reports when a descriptor is ready. Destroy it before closing the descriptor.
class Watch : public Subscription {
 public:
  struct Events {
    bool readable = false;
    bool writable = false;
    bool operator==(const Events&) const = default;
  };

  // Errors and hang-ups are reported as readiness: the next read or write names them.
  virtual void Await(Events events) = 0;
};

class Loop final : public Scheduler {
 public:
  // `busy_poll` is the longest that PollForReply keeps the loop from sleeping.
  explicit Loop(Duration busy_poll = {});
  ~Loop() override;

  // Runs until Stop, and may then be run again.
  void Run();
  void Stop();

  // Whether no task is queued and no worker busy.
  bool Idle() const;

  // Like Soon, but safe to call from any thread.
  void Post(Task task);

  // The watch starts out awaiting `readable`. The handler may destroy it.
  std::unique_ptr<Watch> WatchDescriptor(int descriptor, Function<void(Watch::Events)> handler);
  std::unique_ptr<Subscription> WatchSignal(int signal, Task handler);

  // Polls instead of sleeping if recent replies were fast, which saves a wake-up. Destroy the
  // result, which may be null, when the reply arrives.
  [[nodiscard]] std::unique_ptr<Subscription> PollForReply();

  TimePoint Now() const override;
  void Soon(Task task) override;
  Timer After(Duration delay, Task task) override;
  void RunOnWorker(Task work, Task then) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorlease::daemon
