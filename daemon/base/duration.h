#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace tensorlease::daemon {

using Duration = std::chrono::microseconds;
using TimePoint = std::chrono::time_point<std::chrono::steady_clock, Duration>;

// A client's microseconds, capped so that adding them to a time cannot overflow.
inline Duration DurationFromMicros(uint64_t micros) {
  constexpr Duration kLongest = std::chrono::years(10);
  return Duration(std::min<uint64_t>(micros, kLongest.count()));
}

inline uint64_t Milliseconds(Duration duration) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(duration).count();
}

}  // namespace tensorlease::daemon
