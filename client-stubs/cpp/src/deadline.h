#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#include "tensorlease/error.h"
#include "tensorlease/request.h"

namespace tensorlease::internal {

using Clock = std::chrono::steady_clock;

// How long past a timeout or a cancel the library still waits for the daemon's own answer, which
// says whether the model ran.
inline constexpr Duration kGrace = std::chrono::milliseconds(50);

// The longest that closing anything waits for the daemon.
inline constexpr Duration kCloseWait = std::chrono::seconds(2);

// A deadline, or none. It remembers the caller's timeout, so that errors can quote it.
class Deadline {
 public:
  Deadline() = default;
  explicit Deadline(Duration timeout) : timeout_(timeout) {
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

  Deadline WithGrace(Duration grace = kGrace) const {
    Deadline later = *this;
    if (!never()) {
      later.time_ += std::chrono::ceil<Clock::duration>(grace);
    }
    return later;
  }

  // Leaves half of the time for something else, if the first half is not too short.
  Deadline Halfway(Duration least) const {
    Deadline sooner = *this;
    if (!never()) {
      sooner.time_ = std::min(time_, Deadline(std::max(remaining() / 2, least)).time_);
    }
    return sooner;
  }

  // In milliseconds, as poll() takes it.
  int PollTimeout() const {
    constexpr double kLongestMs = 3'600'000;
    return never() ? -1
                   : static_cast<int>(std::min(std::ceil(remaining().count() * 1000), kLongestMs));
  }

  // For a request's `timeout_us`, where 0 means none. Throws if there is no time left to send it.
  std::uint64_t TimeoutUs() const;

  // Makes the error for a cancellation or a timeout. `when` says what the call was waiting for.
  Error GaveUp(bool cancelled, std::string_view when) const;
  // "the timeout of 5s passed".
  std::string TimeoutText() const;

  static std::uint64_t Microseconds(Duration duration) {
    const Duration bounded = std::min(std::max(Duration::zero(), duration), kLongest);
    return std::chrono::ceil<std::chrono::microseconds>(bounded).count();
  }

 private:
  // Anything longer counts as never, so that no clock overflows, here or in the daemon.
  static constexpr Duration kLongest = std::chrono::years(1);

  Duration timeout_ = kForever;
  Clock::time_point time_ = Clock::time_point::max();
};

// For a call that waits until Triton is ready, whose last check may take the daemon 2 s more.
inline Deadline DeadlineForWait(Duration wait) {
  constexpr Duration kTimeToAnswer = std::chrono::seconds(3);
  return wait > Duration::zero() ? Deadline(wait).WithGrace(kTimeToAnswer) : Deadline();
}

inline Deadline Earlier(Deadline one, Deadline other) {
  return one.time() < other.time() ? one : other;
}

}  // namespace tensorlease::internal
