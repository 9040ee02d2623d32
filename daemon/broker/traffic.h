// How the requests of one model, or of one session, have ended for their callers.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "base/duration.h"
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

Ending EndingFor(v1::Reason reason);
// "timed_out".
const std::string& EndingName(Ending ending);

inline bool IsFailure(Ending ending) {
  return ending != Ending::kAnswered && ending != Ending::kCancelled;
}

// Cuts time into periods of ten seconds. What is in this one or the last is recent.
class Periods {
 public:
  // How many have begun since the last call, up to 2.
  int AdvanceTo(TimePoint now) { return now < end_ ? 0 : Begin(now); }
  double RecentRate(uint64_t count, TimePoint now) const;

 private:
  int Begin(TimePoint now);

  TimePoint end_ = TimePoint::min();
  TimePoint recent_since_;
};

class Traffic {
 public:
  struct LastFailure {
    TimePoint time;
    uint32_t uid = 0;
    v1::FailedRequest request;
  };

  void AddAnswer(TimePoint now) {
    Add(Ending::kAnswered, now);
    failed_in_a_row_ = 0;
    last_answer_ = now;
  }
  // A cancellation is counted, but is no failure.
  void AddError(Ending ending, const std::shared_ptr<const LastFailure>& failure);

  bool HasAnsweredSince(TimePoint time) const { return last_answer_ > time; }

  // Leaves out the requests in flight.
  v1::Traffic Report(const Caller& caller, TimePoint now) const;

 private:
  using Counts = std::array<uint64_t, kEndings>;

  void Add(Ending ending, TimePoint now) {
    AgeTo(now);
    ++total_[static_cast<size_t>(ending)];
  }
  void AgeTo(TimePoint now) {
    for (int begun = periods_.AdvanceTo(now); begun > 0; --begun) {
      before_last_period_ = before_this_period_;
      before_this_period_ = total_;
    }
  }

  Periods periods_;
  uint64_t failed_in_a_row_ = 0;
  TimePoint last_answer_ = TimePoint::min();
  Counts total_ = {};
  Counts before_this_period_ = {};
  Counts before_last_period_ = {};
  std::shared_ptr<const LastFailure> last_failure_;
};

}  // namespace tensorlease::daemon
