#include "pin_table.h"

#include <algorithm>
#include <string>

#include "frames.h"
#include "messages.h"

namespace tensorlease::internal {
namespace {

Error Stranded(const Error& cause) {
  return Refusal(cause.reason(),
                 std::string("an earlier request may still be using this memory: ") + cause.what());
}

Error StillInUse(Deadline deadline, const std::stop_token& cancel) {
  return deadline.GaveUp(cancel.stop_requested(),
                         "while an earlier request was still using the same memory");
}

}  // namespace

bool Conflict(const Access& one, const Access& other) {
  const std::uint64_t start = std::max(one.offset, other.offset);
  const std::uint64_t end = std::min(one.offset + one.byte_size, other.offset + other.byte_size);
  return start < end && (one.writes || other.writes);
}

Obstacle PinTable::WorstObstacle(std::span<const Access> accesses) const {
  Obstacle worst = Obstacle::kNone;
  for (const Access& access : accesses) {
    if (why_ended_ && access.writes) {
      throw Error(*why_ended_);
    }
    const auto found = leases_.find(access.lease);
    if (found == leases_.end()) {
      continue;
    }
    const Entry& entry = found->second;
    if (entry.why_lost) {
      throw Error(*entry.why_lost);
    }
    for (const Pinned& pin : entry.pins) {
      if (!Conflict(pin.access, access)) {
        continue;
      }
      if (pin.stranded && entry.why_stranded) {
        throw Error(*entry.why_stranded);
      }
      worst = std::max(worst, pin.abandoned ? Obstacle::kAbandonedRequest : Obstacle::kRequest);
    }
  }
  return worst;
}

// Returns the remaining conflict, which is worse than `tolerated` if the wait was cut short.
Obstacle PinTable::Wait(std::unique_lock<std::mutex>& lock, Obstacle tolerated,
                        std::span<const Access> accesses, Deadline deadline,
                        const std::stop_token& cancel) {
  Obstacle obstacle = WorstObstacle(accesses);
  while (obstacle > tolerated && !deadline.passed() && !cancel.stop_requested()) {
    const bool away = daemon_away_;
    const Deadline until = away ? Earlier(deadline, Deadline(reconnect_wait_)) : deadline;
    const bool changed = changed_.wait_until(lock, cancel, until.time(), [&] {
      obstacle = WorstObstacle(accesses);
      return daemon_away_ != away || obstacle <= tolerated;
    });
    if (!changed && !deadline.passed() && !cancel.stop_requested()) {
      throw Stranded(GaveUpWaiting(/*cancelled=*/false, deadline));
    }
  }
  return obstacle;
}

bool PinTable::Await(std::span<const Access> accesses, Deadline deadline) {
  std::unique_lock lock(mutex_);
  return Wait(lock, Obstacle::kNone, accesses, deadline, {}) == Obstacle::kNone;
}

Obstacle PinTable::AwaitAtMost(Obstacle tolerated, const Access& access, Deadline deadline,
                               const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  const Obstacle obstacle = Wait(lock, tolerated, {&access, 1}, deadline, cancel);
  if (obstacle > tolerated) {
    throw StillInUse(deadline, cancel);
  }
  return obstacle;
}

void PinTable::Pin(std::uint64_t request, std::span<const Access> accesses,
                   std::span<const Access> awaited, Deadline deadline,
                   const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  if (Wait(lock, Obstacle::kNone, awaited, deadline, cancel) != Obstacle::kNone) {
    throw StillInUse(deadline, cancel);
  }
  for (const Access& access : accesses) {
    leases_[access.lease].pins.push_back({.request = request, .access = access});
  }
}

void PinTable::Abandon(std::uint64_t request, std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses) {
    for (Pinned& pin : leases_[access.lease].pins) {
      pin.abandoned |= pin.request == request;
    }
  }
  changed_.notify_all();
}

void PinTable::Unpin(std::uint64_t request, std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses) {
    std::erase_if(leases_[access.lease].pins,
                  [request](const Pinned& pin) { return pin.request == request; });
  }
  changed_.notify_all();
}

void PinTable::Strand(std::uint64_t request, std::span<const Access> accesses, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses) {
    Entry& entry = leases_[access.lease];
    entry.why_stranded = Stranded(cause);
    for (Pinned& pin : entry.pins) {
      pin.stranded |= pin.request == request;
    }
  }
  changed_.notify_all();
}

void PinTable::Lose(std::uint64_t lease, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  leases_[lease].why_lost = cause;
  changed_.notify_all();
}

void PinTable::End(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  why_ended_ = cause;
  changed_.notify_all();
}

void PinTable::SetDaemonAway(bool away) {
  const std::scoped_lock lock(mutex_);
  daemon_away_ = away;
  changed_.notify_all();
}

bool PinTable::IsClean(std::uint64_t lease) {
  const std::scoped_lock lock(mutex_);
  const auto found = leases_.find(lease);
  return found == leases_.end() || (found->second.pins.empty() && !found->second.why_lost);
}

void PinTable::Forget(std::uint64_t lease) {
  const std::scoped_lock lock(mutex_);
  leases_.erase(lease);
}

}  // namespace tensorlease::internal
