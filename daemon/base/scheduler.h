// Time and threads, as the daemon's single-threaded parts see them. The real one is Loop; tests
// hand in one that they step themselves. No virtual method runs its task before it returns.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/duration.h"
#include "base/result.h"

namespace tensorlease::daemon {

using Task = Function<void()>;

// Copying or parsing more than this at once would keep other clients waiting for the loop.
inline constexpr size_t kLargeMessageBytes = size_t{256} << 10;

// Makes a callback that calls `function` with the object, unless the object has been destroyed.
template <typename T>
auto IfAlive(std::weak_ptr<T> weak, auto function) {
  return [weak = std::move(weak), function = std::move(function)](auto&&... args) mutable {
    if (const std::shared_ptr<T> object = weak.lock()) {
      std::invoke(function, *object, std::forward<decltype(args)>(args)...);
    }
  };
}

// A function that runs `then` when it, or any copy of it, has been called `count` times.
inline std::function<void()> Countdown(size_t count, Task then) {
  return [state = std::make_shared<std::pair<size_t, Task>>(count, std::move(then))] {
    if (--state->first == 0) {
      state->second();
    }
  };
}

// A base for objects that callbacks or other objects point to.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

// Keeps something active, such as a timer or a watch, until this object is destroyed.
class Subscription {
 public:
  virtual ~Subscription() = default;
};
using Timer = std::unique_ptr<Subscription>;

class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual TimePoint Now() const = 0;

  // Runs a task once the current one has returned, after those queued before it.
  virtual void Soon(Task task) = 0;

  // Empties the list, and runs each of its tasks in that way.
  void Wake(std::vector<Task>& waiting) {
    for (Task& task : std::exchange(waiting, {})) {
      Soon(std::move(task));
    }
  }
  // Runs a task after a delay, unless the timer is destroyed first.
  [[nodiscard]] virtual Timer After(Duration delay, Task task) = 0;

  // Runs blocking `work` on another thread, and hands what it returns to `then` on this one.
  // What either of them captured is destroyed on this one.
  template <typename Work, typename Then>
  void Offload(Work work, Then then) {
    auto result = std::make_unique<std::optional<std::invoke_result_t<Work>>>();
    Task produce = [work = std::move(work), slot = result.get()]() mutable {
      slot->emplace(work());
    };
    Task consume = [then = std::move(then), result = std::move(result)]() mutable {
      then(std::move(**result));
    };
    RunOnWorker(std::move(produce), std::move(consume));
  }

  // Like Offload for large work. For few bytes, both functions run before this returns.
  template <typename Work, typename Then>
  void OffloadIfLarge(size_t bytes, Work work, Then then) {
    if (bytes > kLargeMessageBytes) {
      Offload(std::move(work), std::move(then));
    } else {
      then(work());
    }
  }

  // Destroys `data`, on a worker if it is so large that freeing it would stall the loop.
  template <typename Data>
  void Discard(size_t bytes, Data data) {
    constexpr size_t kSlowToFree = size_t{8} << 20;
    if (bytes > kSlowToFree) {
      RunOnWorker([data = std::move(data)]() mutable { const Data taken = std::move(data); },
                  [] {});
    }
  }

  // Offload, for work that returns nothing.
  virtual void RunOnWorker(Task work, Task then) = 0;
};

}  // namespace tensorlease::daemon
