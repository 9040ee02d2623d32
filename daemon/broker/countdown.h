#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "base/scheduler.h"

namespace tensorlease::daemon {

// A function that runs `then` when it, or any copy of it, has been called `count` times.
inline std::function<void()> Countdown(size_t count, Task then) {
  return [state = std::make_shared<std::pair<size_t, Task>>(count, std::move(then))] {
    if (--state->first == 0) {
      state->second();
    }
  };
}

}  // namespace tensorlease::daemon
