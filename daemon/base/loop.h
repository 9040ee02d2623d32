// The daemon's event loop, on libuv. The thread that runs it owns all state; other threads only
// Post to it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/scheduler.h"

struct uv_async_s;
struct uv_idle_s;
struct uv_loop_s;
struct uv_timer_s;

namespace tensorlease::daemon {

// Reports when a descriptor is ready. Destroy it before closing the descriptor.
class Watch final : public Subscription, Immovable {
 public:
  struct Events {
    bool readable = false;
    bool writable = false;
    bool operator==(const Events&) const = default;
  };
  struct Poll;

  explicit Watch(Poll* poll) : poll_(poll) {}
  ~Watch() override;

  // Errors and hang-ups are reported as readiness: the next read or write names them.
  void Await(Events events);

 private:
  Poll* poll_;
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
  bool Idle() const { return jobs_ == 0 && queued_.empty(); }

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
  // When it is due, and a serial number.
  using TimerKey = std::pair<TimePoint, uint64_t>;

  void RunPosted();
  void StayAwake();
  void RunQueued();
  void SetAlarm();
  void RunDueTimers();

  std::unique_ptr<uv_loop_s> loop_;
  // All timers share this one, so a request's timeout costs no handle of its own.
  std::unique_ptr<uv_timer_s> alarm_;
  // While it is active, the loop does not sleep.
  std::unique_ptr<uv_idle_s> idle_;
  std::unique_ptr<uv_async_s> doorbell_;

  std::map<TimerKey, Task> timers_;
  uint64_t timers_made_ = 0;
  std::vector<Task> queued_;
  uint64_t jobs_ = 0;
  std::mutex posted_mutex_;
  std::vector<Task> posted_;

  Duration poll_limit_;
  std::optional<TimePoint> poll_until_;
  int polls_to_skip_ = 0;
  int next_pause_ = 0;
};

}  // namespace tensorlease::daemon
