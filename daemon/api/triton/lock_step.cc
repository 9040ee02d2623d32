#include "api/triton/lock_step.h"

namespace tensorlease::daemon {
namespace {

constexpr int kAnswersUntilSteady = 8;
// For a slower model, HTTP gains nothing that a caller would notice.
constexpr Duration kQuickAnswer = std::chrono::milliseconds(10);
// The model may be waiting for the request that is held.
constexpr Duration kLongestHold = std::chrono::milliseconds(100);

}  // namespace

bool LockStep::IsSteady() const {
  return !has_sent_early_ && quick_answers_ >= kAnswersUntilSteady;
}

void LockStep::Admit(Function<void(bool)> submit) {
  sent_ = scheduler_.Now();
  if (++unanswered_ == 1) {
    submit(IsSteady());
  } else if (IsSteady()) {
    has_sent_early_ = true;
    held_ = std::move(submit);
    ReleaseAfter(kLongestHold);
  } else {
    Reset();
    submit(false);
  }
}

void LockStep::NoteAnswer() {
  if (--unanswered_ > 0 || scheduler_.Now() - sent_ > kQuickAnswer) {
    Reset();
  } else if (quick_answers_ < kAnswersUntilSteady) {
    ++quick_answers_;
  }
  if (held_) {
    ReleaseAfter({});
  }
}

void LockStep::ReleaseAfter(Duration delay) {
  release_ = scheduler_.After(delay, [this] { std::exchange(held_, nullptr)(false); });
}

}  // namespace tensorlease::daemon
