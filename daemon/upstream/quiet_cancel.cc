#include "upstream/quiet_cancel.h"

#include <algorithm>

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPeriod = 100ms;
// With so many in a period, the gaps are too short for a timer to hit.
constexpr int kManyResponses = 15;
// A model that is silent for so long is queued or slow, and any moment is as good as another.
constexpr Duration kLongSilence = 250ms;

}  // namespace

QuietCancel::QuietCancel(Scheduler& scheduler, size_t window_bytes, Task cancel)
    : scheduler_(scheduler),
      window_bytes_(window_bytes),
      cancel_(std::move(cancel)),
      last_response_(scheduler.Now()),
      period_timer_(scheduler.After(kPeriod, [this] { EndPeriod(); })) {
  AwaitLongSilence();
}

void QuietCancel::NoteResponse(size_t bytes) {
  if (filling_window_ || cancel_ == nullptr) {
    return;
  }
  const TimePoint now = scheduler_.Now();
  ++period_.responses;
  period_.bytes += bytes;
  period_.longest_gap = std::max(period_.longest_gap, now - std::exchange(last_response_, now));
  AwaitGap();
}

void QuietCancel::EndPeriod() {
  last_period_ = std::exchange(period_, {});
  if (last_period_->responses < kManyResponses) {
    period_timer_ = scheduler_.After(kPeriod, [this] { EndPeriod(); });
    return;
  }
  // The model may slow down meanwhile, so it gets several times as long as it should need.
  constexpr int kMargin = 3;
  const Duration time_to_fill = kPeriod * window_bytes_ / std::max<size_t>(last_period_->bytes, 1);
  filling_window_ = true;
  cancel_timer_ = scheduler_.After(kPeriod + (kMargin * time_to_fill), [this] { Cancel(); });
}

void QuietCancel::AwaitGap() {
  if (!last_period_) {
    AwaitLongSilence();
    return;
  }
  // By a quarter of a gap, a burst or the stream's end has had time to come.
  const Duration gap = std::max(period_.longest_gap, last_period_->longest_gap);
  cancel_timer_ = scheduler_.After(std::min(gap / 4, kLongSilence), [this, gap] {
    // On a busy host the timer can be late, and the next response near.
    if (scheduler_.Now() - last_response_ < gap * 2 / 3) {
      Cancel();
    } else {
      AwaitLongSilence();
    }
  });
}

void QuietCancel::AwaitLongSilence() {
  cancel_timer_ = scheduler_.After(kLongSilence, [this] { Cancel(); });
}

void QuietCancel::Cancel() {
  period_timer_.reset();
  filling_window_ = false;
  std::exchange(cancel_, nullptr)();
}

}  // namespace tensorlease::daemon
