#include "deadline.h"

#include "messages.h"

namespace tensorlease::internal {

std::uint64_t Deadline::TimeoutUs() const {
  if (passed()) {
    throw GaveUp(/*cancelled=*/false, "before the request was sent");
  }
  return never() ? 0 : std::max<std::uint64_t>(Microseconds(remaining()), 1);
}

Error Deadline::GaveUp(bool cancelled, std::string_view when) const {
  std::string message = cancelled ? "cancelled" : TimeoutText();
  return Refusal(cancelled ? Reason::kCancelled : Reason::kTimeout,
                 message.append(" ").append(when));
}

std::string Deadline::TimeoutText() const {
  // Rounding up would turn 0.07 s, which a double holds as a little more, into 70001us.
  const Duration bounded = std::min(std::max(Duration::zero(), timeout_), kLongest);
  std::int64_t count = std::chrono::round<std::chrono::microseconds>(bounded).count();
  std::string_view unit = "us";
  for (const std::string_view larger : {"ms", "s"}) {
    if (count % 1000 == 0) {
      count /= 1000;
      unit = larger;
    }
  }
  return "the timeout of " + std::to_string(count).append(unit) + " passed";
}

}  // namespace tensorlease::internal
