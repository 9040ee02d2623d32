#include "upstream/grpc/quiet_cancel.h"

#include <algorithm>
#include <vector>

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToEnd = 500ms;
constexpr std::chrono::duration<double> kLongestWait = 10s;
// Long enough for a cancellation to reach Triton before the next response does.
constexpr Duration kSafeSpan = 7ms;
// The rest of a burst, or the final flag, follows within this time.
constexpr Duration kAtOnce = 1ms;
// A model that is silent for this long is queued or slow, so no moment is safer than another. The
// number is not round, because many models send responses at round intervals.
constexpr Duration kLongSilence = 617ms;
constexpr size_t kGapsKept = 32;

struct Span {
  Duration start{};
  Duration length{};
};

// A busy host also causes a few long gaps, so a span counts only if enough gaps were that long.
Span LongestQuietSpan(const std::deque<Duration>& latest) {
  std::vector<Duration> gaps(latest.begin(), latest.end());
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

}  // namespace

QuietCancel::QuietCancel(Scheduler& scheduler, Task cancel)
    : scheduler_(scheduler), cancel_(std::move(cancel)), abandoned_(scheduler.Now()) {
  CancelAfterSilence();
}

void QuietCancel::NoteResponse() {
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
  const auto [start, length] = LongestQuietSpan(gaps_);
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

void QuietCancel::CancelAfterSilence() {
  timer_ = scheduler_.After(kLongSilence, [this] { std::exchange(cancel_, nullptr)(); });
}

}  // namespace tensorlease::daemon
