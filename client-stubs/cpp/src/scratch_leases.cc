// The leases that plain requests take by themselves, and can mostly do without.
#include <thread>

#include "connection.h"
#include "lease_allocator.h"

namespace tensorlease::internal {
namespace {

// The daemon refuses a lease within this if it can never fit. Otherwise it first waits for room.
constexpr Duration kPromptAnswer = std::chrono::milliseconds(100);
// For this long after a wait in vain, requests that can do without a new lease ask for none.
constexpr Duration kRefusalPause = std::chrono::seconds(2);

}  // namespace

Hold LeaseAllocator::AcquireIfFree(std::size_t byte_size, const v1::Placement& placement,
                                   Deadline deadline, LeaseClaim& claim) {
  Hold lease = Reuse(byte_size, placement);
  if (!lease && Clock::now() >= PausedUntil(placement).load()) {
    const Clock::time_point asked_at = Clock::now();
    try {
      lease = LeaseAnew(byte_size, placement, Fit::kRoomy, deadline.Halfway(kPromptAnswer), {});
    } catch (const Error& error) {
      PauseIfWaited(placement, error, asked_at);
      if ((!IsForWantOfRoom(error) && error.reason() != Reason::kTimeout) || deadline.passed()) {
        throw;
      }
    }
  }
  if (lease && lease->gpu == nullptr) {
    claim = claims_;
  }
  return lease;
}

Hold LeaseAllocator::AcquireInTurn(std::size_t byte_size, Deadline deadline,
                                   const std::stop_token& cancel, LeaseClaim& claim) {
  std::unique_lock turn(turn_, std::defer_lock);
  Hold lease = Reuse(byte_size, {});
  while (!lease) {
    if (cancel.stop_requested() || deadline.passed()) {
      throw deadline.GaveUp(cancel.stop_requested(), "while waiting for room for a lease");
    }
    if (!turn && !turn.try_lock()) {
      std::this_thread::sleep_for(kRetryPause);
      continue;
    }
    const bool was_busy = claims_.use_count() > 1;
    const Clock::time_point asked_at = Clock::now();
    try {
      lease = AcquireScratch(byte_size, {}, deadline);
    } catch (const Error& error) {
      const bool may_fit = PauseIfWaited({}, error, asked_at);
      const bool room_may_return = was_busy || claims_.use_count() > 1;
      if (!IsForWantOfRoom(error) || !may_fit || !room_may_return) {
        throw;
      }
    }
  }
  claim = claims_;
  return lease;
}

bool LeaseAllocator::PauseIfWaited(const v1::Placement& placement, const Error& error,
                                   Clock::time_point asked_at) {
  const bool has_waited = error.reason() == Reason::kTimeout ||
                          (IsForWantOfRoom(error) && Clock::now() - asked_at >= kPromptAnswer);
  if (has_waited) {
    PausedUntil(placement) = Deadline(kRefusalPause).time();
  }
  return has_waited;
}

std::atomic<Clock::time_point>& LeaseAllocator::PausedUntil(const v1::Placement& placement) {
  return placement.memory() > v1::MEMORY_KIND_HOST ? gpu_paused_until_ : host_paused_until_;
}

}  // namespace tensorlease::internal
