// How the requests of one model, or of one session, have ended for their callers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/duration.h"
#include "base/request_counts.h"
#include "base/result.h"
#include "broker/ids.h"

namespace tensorlease::daemon {

// In the order of the fields of v1::RequestCounts.
enum class Ending : uint8_t {
  kAnswered,
  kRefused,
  kShed,
  kTimedOut,
  kCancelled,
  kModelFailed,
  kUpstreamLost,
};
inline constexpr size_t kEndings = 7;

inline Ending EndingFor(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_OVERLOADED:
      return Ending::kShed;
    case v1::REASON_TIMEOUT:
      return Ending::kTimedOut;
    case v1::REASON_CANCELLED:
    case v1::REASON_REQUEST_BARRED:
    case v1::REASON_REVOKED:
      return Ending::kCancelled;
    case v1::REASON_MODEL_FAILED:
      return Ending::kModelFailed;
    case v1::REASON_UPSTREAM_UNAVAILABLE:
      return Ending::kUpstreamLost;
    default:
      return Ending::kRefused;
  }
}

// "timed_out".
inline const std::string& EndingName(Ending ending) {
  return v1::RequestCounts::descriptor()->field(static_cast<int>(ending))->name();
}

inline bool IsFailure(Ending ending) {
  return ending != Ending::kAnswered && ending != Ending::kCancelled;
}

// Counts events in numbered buckets. Time is cut into periods of ten seconds from the first event,
// and only this period and the last count.
template <size_t kBuckets>
class RecentCounts {
 public:
  void Add(size_t bucket, TimePoint now) {
    first_ = std::min(first_, now);
    const int64_t number = PeriodOf(now);
    Period& period = periods_[number % 2];
    if (period.number != number) {
      period = {.number = number};
    }
    ++period.counts[bucket];
  }

  uint64_t In(size_t bucket, TimePoint now) const {
    uint64_t count = 0;
    for (const Period& period : periods_) {
      count += period.number + 1 >= PeriodOf(now) ? period.counts[bucket] : 0;
    }
    return count;
  }

  double PerSecond(uint64_t count, TimePoint now) const {
    const TimePoint since =
        std::min(first_, now) + std::max<int64_t>(PeriodOf(now) - 1, 0) * kPeriod;
    // Keep the first request from showing as a rate of thousands a second.
    return count / std::max(std::chrono::duration<double>(now - since).count(), 1.0);
  }

 private:
  static constexpr Duration kPeriod = std::chrono::seconds(10);
  struct Period {
    int64_t number = 0;
    std::array<uint32_t, kBuckets> counts = {};
  };

  int64_t PeriodOf(TimePoint now) const { return (now - std::min(first_, now)) / kPeriod; }

  TimePoint first_ = TimePoint::max();
  std::array<Period, 2> periods_;
};

class Traffic {
 public:
  struct LastFailure {
    TimePoint time;
    uint32_t uid = 0;
    v1::FailedRequest request;
  };

  // `failure` is kept only if the ending is a failure.
  void Add(Ending ending, TimePoint now, const std::optional<LastFailure>& failure = {}) {
    ++total_[static_cast<size_t>(ending)];
    recent_.Add(static_cast<size_t>(ending), now);
    if (ending == Ending::kAnswered) {
      failed_in_a_row_ = 0;
      last_answer_ = now;
    } else if (IsFailure(ending)) {
      ++failed_in_a_row_;
      last_failure_ = failure;
    }
  }

  bool HasAnsweredSince(TimePoint time) const { return last_answer_ > time; }

  // Leaves out the requests in flight.
  v1::Traffic Report(const Caller& caller, TimePoint now) const {
    v1::Traffic report;
    const auto* reflection = v1::RequestCounts::GetReflection();
    for (size_t index = 0; index < kEndings; ++index) {
      const auto* field = v1::RequestCounts::descriptor()->field(static_cast<int>(index));
      reflection->SetUInt64(report.mutable_total(), field, total_[index]);
      reflection->SetUInt64(report.mutable_recent(), field, recent_.In(index, now));
    }
    report.set_requests_per_second(recent_.PerSecond(CountAll(report.recent()), now));
    report.set_failed_in_a_row(failed_in_a_row_);
    if (last_failure_) {
      v1::FailedRequest& shown = *report.mutable_last_failure();
      // A model's error may quote the request.
      if (caller.MaySee({.uid = last_failure_->uid})) {
        shown = last_failure_->request;
      }
      shown.set_reason(last_failure_->request.reason());
      shown.set_age_ms(Milliseconds(now - last_failure_->time));
    }
    report.set_failing(IsFailing(report));
    return report;
  }

 private:
  static bool IsFailing(const v1::Traffic& traffic) {
    constexpr uint64_t kFewestFailures = 3;
    constexpr uint64_t kLeastPercent = 5;
    // Requests that fail slowly are too few to fill the recent periods.
    constexpr uint64_t kRunCountsForMs = 60'000;
    if (traffic.failed_in_a_row() >= kFewestFailures &&
        traffic.last_failure().age_ms() < kRunCountsForMs) {
      return true;
    }
    const uint64_t failed = CountFailures(traffic.recent());
    return failed >= kFewestFailures &&
           failed * 100 >= (failed + traffic.recent().answered()) * kLeastPercent;
  }

  std::array<uint64_t, kEndings> total_ = {};
  RecentCounts<kEndings> recent_;
  uint64_t failed_in_a_row_ = 0;
  TimePoint last_answer_ = TimePoint::min();
  std::optional<LastFailure> last_failure_;
};

}  // namespace tensorlease::daemon
