#include "upstream/grpc/quiet_cancel.h"

#include <algorithm>

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToEnd = 100ms;
// Long enough for a cancellation to reach Triton before the next response does.
constexpr Duration kLongGap = 6ms;
// A model that is silent for so long is queued or slow, and any moment is as good as another. A
// round number would be the very moment at which many a model sends its next response.
constexpr Duration kLongSilence = 617ms;
// A response that follows a silence may be the first of a burst, whose rest comes within this time.
constexpr Duration kBurst = 13ms;

}  // namespace

QuietCancel::QuietCancel(Scheduler& scheduler, size_t window_bytes, Task cancel)
    : scheduler_(scheduler), window_bytes_(window_bytes), cancel_(std::move(cancel)) {
  CancelAfter(kLongSilence);
}

void QuietCancel::NoteResponse(size_t bytes) {
  if (filling_window_ || cancel_ == nullptr) {
    return;
  }
  const TimePoint now = scheduler_.Now();
  const bool follows_silence = first_response_ && now - last_response_ >= kTimeToEnd;
  if (first_response_) {
    const bool is_long = now - last_response_ >= kLongGap;
    long_gaps_in_a_row_ = is_long ? long_gaps_in_a_row_ + 1 : 0;
    had_short_gap_ |= !is_long;
  }
  first_response_ = first_response_.value_or(now);
  last_response_ = now;
  bytes_ += bytes;

  const Duration watched = now - *first_response_;
  if (follows_silence) {
    CancelInGap(kBurst, kTimeToEnd / 2);
  } else if (watched >= kTimeToEnd && long_gaps_in_a_row_ >= (had_short_gap_ ? 8 : 2)) {
    CancelInGap(1ms, kLongGap / 2);
  } else if (watched >= 3 * kTimeToEnd && had_short_gap_) {
    CancelBehindFullWindow(now);
  } else {
    CancelAfter(kLongSilence);
  }
}

void QuietCancel::CancelInGap(Duration earliest, Duration latest) {
  // If that was the last response, the final flag follows at once.
  timer_ = scheduler_.After(earliest, [this, latest] {
    // On a busy host the timer can be late, and the next response near.
    if (scheduler_.Now() - last_response_ <= latest) {
      Cancel();
    } else {
      had_short_gap_ = true;
      CancelAfter(kLongSilence);
    }
  });
}

void QuietCancel::CancelBehindFullWindow(TimePoint now) {
  // The model may slow down meanwhile, so it gets several times as long as it should need.
  constexpr int kMargin = 3;
  const Duration time_to_fill =
      (now - *first_response_) * window_bytes_ / std::max<size_t>(bytes_, 1);
  filling_window_ = true;
  CancelAfter(std::min<Duration>(kTimeToEnd + (kMargin * time_to_fill), 2s));
}

void QuietCancel::CancelAfter(Duration delay) {
  timer_ = scheduler_.After(delay, [this] { Cancel(); });
}

void QuietCancel::Cancel() {
  filling_window_ = false;
  std::exchange(cancel_, nullptr)();
}

}  // namespace tensorlease::daemon
