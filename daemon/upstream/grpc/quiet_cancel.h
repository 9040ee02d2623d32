// Picks a safe moment to cancel an abandoned stream.
//
// Triton can crash if a cancellation arrives while it is writing a response. So we keep reading,
// and a short stream ends by itself. For a longer one, we use the recent gaps between responses to
// find a quiet span: a range of times after a response in which the next one has never arrived. A
// model that answers every 10 ms is quiet from 0 to 10 ms, and one that sends bursts is quiet
// between them. We cancel early in that span.
//
// Some streams neither end nor pause. They must stop too, so we accept shorter spans as time
// passes, and finally cancel without one. That can crash Triton, which is why it is the last
// resort.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "base/scheduler.h"

namespace tensorlease::daemon {

class QuietCancel {
 public:
  // `cancel` runs once, unless this is destroyed first.
  QuietCancel(Scheduler& scheduler, Task cancel)
      : scheduler_(scheduler), cancel_(std::move(cancel)), abandoned_(scheduler.Now()) {
    CancelAfterSilence();
  }

  void NoteResponse() {
    if (cancel_ == nullptr) {
      return;
    }
    const TimePoint now = scheduler_.Now();
    const Duration gap = now - std::exchange(last_response_, now).value_or(now);
    if (gap >= kAtOnce) {
      gaps_.push_back(gap);
    }
    if (gaps_.size() > kGapsKept) {
      gaps_.pop_front();
    }

    const Duration waited = now - abandoned_;
    if (waited >= kLongestWait) {
      timer_.reset();
      std::exchange(cancel_, nullptr)();
      return;
    }
    const auto [start, length] = LongestQuietSpan();
    if (waited < kTimeToEnd || length < kSafeSpan * (1 - (waited / kLongestWait))) {
      CancelAfterSilence();
      return;
    }
    const Duration eighth = std::max(kAtOnce, length / 8);
    timer_ = scheduler_.After(start + eighth, [this, latest = now + start + (2 * eighth)] {
      // On a busy host the timer can be late, and the next response near.
      scheduler_.Now() <= latest ? std::exchange(cancel_, nullptr)() : CancelAfterSilence();
    });
  }

 private:
  static constexpr std::chrono::milliseconds kTimeToEnd{500};
  static constexpr std::chrono::duration<double> kLongestWait{10};
  // Long enough for a cancellation to reach Triton before the next response does.
  static constexpr std::chrono::milliseconds kSafeSpan{7};
  // The rest of a burst, or the final flag, follows within this time.
  static constexpr Duration kAtOnce = std::chrono::milliseconds(1);
  // A model that is silent for this long is queued or slow, so no moment is safer than another. The
  // number is not round, because many models send responses at round intervals.
  static constexpr std::chrono::milliseconds kLongSilence{617};
  static constexpr size_t kGapsKept = 32;

  struct Span {
    Duration start{};
    Duration length{};
  };

  // A busy host also causes a few long gaps, so a span counts only if enough gaps were that long.
  Span LongestQuietSpan() const {
    std::vector<Duration> gaps(gaps_.begin(), gaps_.end());
    std::ranges::sort(gaps);
    const size_t outlasting = std::max<size_t>(2, gaps.size() / 8);
    Span longest;
    Duration start{};
    for (size_t i = 0; i + outlasting <= gaps.size(); start = gaps[i++]) {
      if (gaps[i] - start > longest.length) {
        longest = {.start = start, .length = gaps[i] - start};
      }
    }
    return longest;
  }

  void CancelAfterSilence() {
    timer_ = scheduler_.After(kLongSilence, [this] { std::exchange(cancel_, nullptr)(); });
  }

  Scheduler& scheduler_;
  Task cancel_;
  TimePoint abandoned_;
  std::optional<TimePoint> last_response_;
  std::deque<Duration> gaps_;
  Timer timer_;
};

}  // namespace tensorlease::daemon
