#include "ledger.h"

#include <algorithm>
#include <string>

#include "frames.h"
#include "messages.h"

namespace tensorlease::internal {
namespace {

bool Conflict(const Access& one, const Access& other) {
  const std::uint64_t start = std::max(one.offset, other.offset);
  const std::uint64_t end = std::min(one.offset + one.byte_size, other.offset + other.byte_size);
  return start < end && (one.writes || other.writes);
}

Error Stranded(const Error& cause) {
  return Refusal(cause.reason(),
                 std::string("an earlier request may still be using this memory: ") + cause.what());
}

}  // namespace

bool Ledger::AreClear(std::span<const Access> accesses) const {
  bool clear = true;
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
      clear = false;
    }
  }
  return clear;
}

bool Ledger::Wait(std::unique_lock<std::mutex>& lock, std::span<const Access> accesses,
                  Deadline deadline, const std::stop_token& cancel) {
  while (!AreClear(accesses)) {
    const bool away = daemon_away_;
    const Deadline until = away ? Earlier(deadline, Deadline(reconnect_wait_)) : deadline;
    if (changed_.wait_until(lock, cancel, until.time(),
                            [&] { return daemon_away_ != away || AreClear(accesses); })) {
      continue;
    }
    if (deadline.passed() || cancel.stop_requested()) {
      return false;
    }
    throw Stranded(GaveUpWaiting(/*cancelled=*/false, deadline));
  }
  return true;
}

bool Ledger::Await(std::span<const Access> accesses, Deadline deadline) {
  std::unique_lock lock(mutex_);
  return Wait(lock, accesses, deadline, {});
}

void Ledger::Pin(std::uint64_t request, std::span<const Access> accesses, Deadline deadline,
                 const std::stop_token& cancel) {
  std::unique_lock lock(mutex_);
  if (!Wait(lock, accesses, deadline, cancel)) {
    const bool cancelled = cancel.stop_requested();
    throw Refusal(cancelled ? Reason::kCancelled : Reason::kTimeout,
                  std::string(cancelled ? "cancelled" : "timed out") +
                      " while an earlier request was still using the same memory");
  }
  for (const Access& access : accesses) {
    leases_[access.lease].pins.push_back({.request = request, .access = access});
  }
}

void Ledger::Unpin(std::uint64_t request, std::span<const Access> accesses) {
  const std::scoped_lock lock(mutex_);
  for (const Access& access : accesses) {
    std::erase_if(leases_[access.lease].pins,
                  [request](const Pinned& pin) { return pin.request == request; });
  }
  changed_.notify_all();
}

void Ledger::Strand(std::uint64_t request, std::span<const Access> accesses, const Error& cause) {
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

void Ledger::Lose(std::uint64_t lease, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  leases_[lease].why_lost = cause;
  changed_.notify_all();
}

void Ledger::End(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  why_ended_ = cause;
  changed_.notify_all();
}

void Ledger::SetDaemonAway(bool away) {
  const std::scoped_lock lock(mutex_);
  daemon_away_ = away;
  changed_.notify_all();
}

bool Ledger::IsClean(std::uint64_t lease) {
  const std::scoped_lock lock(mutex_);
  const auto found = leases_.find(lease);
  return found == leases_.end() || (found->second.pins.empty() && !found->second.why_lost);
}

void Ledger::Forget(std::uint64_t lease) {
  const std::scoped_lock lock(mutex_);
  leases_.erase(lease);
}

}  // namespace tensorlease::internal
