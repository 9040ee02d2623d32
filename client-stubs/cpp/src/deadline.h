#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>

#include "messages.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

using Clock = std::chrono::steady_clock;

// How long past a timeout or a cancel the library still waits for the daemon's own answer, which
// says whether the model ran.
inline constexpr Duration kGrace = std::chrono::milliseconds(200);

// The end of a wait, which may be never.
class Deadline {
 public:
  Deadline() = default;
  explicit Deadline(Duration timeout) {
    if (timeout.count() < kLongest.count()) {
      const Duration from_now = std::max(timeout, Duration::zero());
      time_ = Clock::now() + std::chrono::ceil<Clock::duration>(from_now);
    }
  }

  Clock::time_point time() const { return time_; }
  bool never() const { return time_ == Clock::time_point::max(); }
  bool passed() const { return !never() && Clock::now() >= time_; }
  Duration remaining() const {
    return never() ? kForever : std::max<Duration>(time_ - Clock::now(), Duration::zero());
  }

  Deadline WithGrace() const {
    Deadline later = *this;
    if (!never()) {
      later.time_ += std::chrono::ceil<Clock::duration>(kGrace);
    }
    return later;
  }

  // In milliseconds, as poll() takes it.
  int PollTimeout() const {
    constexpr double kLongestMs = 3'600'000;
    return never() ? -1
                   : static_cast<int>(std::min(std::ceil(remaining().count() * 1000), kLongestMs));
  }

  // For a request's `timeout_us`, where 0 means none. Throws if there is no time left to send it.
  std::uint64_t TimeoutUs() const {
    if (passed()) {
      throw Refusal(Reason::kTimeout, "the timeout passed before the request was sent");
    }
    return never() ? 0 : std::max<std::uint64_t>(Microseconds(remaining()), 1);
  }

  static std::uint64_t Microseconds(Duration duration) {
    const Duration bounded = std::min(std::max(Duration::zero(), duration), kLongest);
    return std::chrono::ceil<std::chrono::microseconds>(bounded).count();
  }

 private:
  // Anything longer counts as never, so that no clock overflows, here or in the daemon.
  static constexpr Duration kLongest = std::chrono::years(1);

  Clock::time_point time_ = Clock::time_point::max();
};

// For a call that waits until Triton is ready, whose last check may take the daemon 2 s more.
inline Deadline DeadlineForWait(Duration wait) {
  return wait > Duration::zero() ? Deadline(wait + std::chrono::seconds(3)) : Deadline();
}

inline Deadline Earlier(Deadline one, Deadline other) {
  return one.time() < other.time() ? one : other;
}

}  // namespace tensorlease::internal
