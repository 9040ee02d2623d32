#include "api/transport/held_bytes.h"

#include "base/text.h"

namespace tensorlease::daemon {

bool HeldBytes::MustWait(Scheduler& scheduler, uint64_t limit) {
  constexpr Duration kLongestWait = std::chrono::seconds(5);
  if (Used() <= limit || is_stuck_) {
    return false;
  }
  if (stuck_timer_ == nullptr) {
    stuck_timer_ = scheduler.After(kLongestWait, [this] {
      is_stuck_ = true;
      wake_();
    });
  }
  return true;
}

Result<> HeldBytes::CheckRoom(uint64_t limit) const {
  if (Used() > limit) {
    return Fail(v1::REASON_LIMIT_EXCEEDED,
                "the daemon holds over {} for this connection: read its responses, and send fewer "
                "calls at once",
                FormatBytes(limit));
  }
  return {};
}

void HeldBytes::NoteFreed() {
  if (std::exchange(stuck_timer_, nullptr) != nullptr) {
    is_stuck_ = false;
    wake_();
  }
}

}  // namespace tensorlease::daemon
