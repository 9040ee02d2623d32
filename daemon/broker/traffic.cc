#include "broker/traffic.h"

#include <algorithm>

#include "base/request_counts.h"

namespace tensorlease::daemon {
namespace {

constexpr Duration kPeriod = std::chrono::seconds(10);

bool IsFailing(const v1::Traffic& traffic) {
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

}  // namespace

Ending EndingFor(v1::Reason reason) {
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

const std::string& EndingName(Ending ending) {
  return v1::RequestCounts::descriptor()->field(static_cast<int>(ending))->name();
}

int Periods::Begin(TimePoint now) {
  if (end_ == TimePoint::min()) {
    recent_since_ = now;
    end_ = now + kPeriod;
    return 0;
  }
  const int64_t begun = ((now - end_) / kPeriod) + 1;
  end_ += begun * kPeriod;
  recent_since_ = end_ - (2 * kPeriod);
  return std::min<int64_t>(begun, 2);
}

double Periods::RecentRate(uint64_t count, TimePoint now) const {
  // Keep the first request from showing as a rate of thousands a second.
  return static_cast<double>(count) /
         std::max(std::chrono::duration<double>(now - recent_since_).count(), 1.0);
}

void Traffic::AddError(Ending ending, const std::shared_ptr<const LastFailure>& failure) {
  Add(ending, failure->time);
  if (IsFailure(ending)) {
    ++failed_in_a_row_;
    last_failure_ = failure;
  }
}

v1::Traffic Traffic::Report(const Caller& caller, TimePoint now) const {
  Traffic aged = *this;
  aged.AgeTo(now);
  v1::Traffic report;
  const auto* reflection = v1::RequestCounts::GetReflection();
  for (size_t index = 0; index < kEndings; ++index) {
    const auto* field = v1::RequestCounts::descriptor()->field(static_cast<int>(index));
    reflection->SetUInt64(report.mutable_total(), field, total_[index]);
    reflection->SetUInt64(report.mutable_recent(), field,
                          total_[index] - aged.before_last_period_[index]);
  }
  report.set_requests_per_second(aged.periods_.RecentRate(CountAll(report.recent()), now));
  report.set_failed_in_a_row(failed_in_a_row_);
  if (last_failure_ != nullptr) {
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

}  // namespace tensorlease::daemon
