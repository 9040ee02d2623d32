// Which bytes of a session's leases may be touched now.
//
// A request pins the ranges that it uses, from before it is sent until it has settled. A later
// request that conflicts with a pin waits for it. So does the caller, unless the request was
// abandoned. If we can never learn that a request has settled, its pins are "stranded", and a
// conflict with them is an error.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <unordered_map>
#include <vector>

#include "deadline.h"
#include "tensorlease/error.h"

namespace tensorlease::internal {

struct Access {
  std::uint64_t lease = 0;
  std::uint64_t offset = 0;
  std::uint64_t byte_size = 0;
  bool writes = false;
};

// Whether two accesses to one lease overlap, and at least one of them writes.
bool Conflict(const Access& one, const Access& other);

// The kinds of conflict, from the mildest to the worst.
enum class Obstacle : std::uint8_t { kNone, kAbandonedRequest, kRequest };

class PinTable {
 public:
  explicit PinTable(Duration reconnect_wait) : reconnect_wait_(reconnect_wait) {}

  // Returns whether the conflicts ended before the deadline. Throws if they never will.
  bool Await(std::span<const Access> accesses, Deadline deadline = {});

  // Waits until no conflict is worse than `tolerated`, and returns the worst that remains. Throws
  // kTimeout or kCancelled.
  Obstacle AwaitAtMost(Obstacle tolerated, const Access& access, Deadline deadline,
                       const std::stop_token& cancel);

  // Waits likewise until `awaited` are clear, which must include `accesses`, and pins those.
  void Pin(std::uint64_t request, std::span<const Access> accesses, std::span<const Access> awaited,
           Deadline deadline, const std::stop_token& cancel);
  void Abandon(std::uint64_t request, std::span<const Access> accesses);
  void Unpin(std::uint64_t request, std::span<const Access> accesses);
  void Strand(std::uint64_t request, std::span<const Access> accesses, const Error& cause);

  // Makes every access to a lease throw.
  void Lose(std::uint64_t lease, const Error& cause);
  // Makes every write throw, and leaves results readable.
  void End(const Error& cause);
  // Nothing settles without a daemon, so a wait then throws after `reconnect_wait`.
  void SetDaemonAway(bool away);
  // Whether a lease is neither lost nor pinned.
  bool IsClean(std::uint64_t lease);
  void Forget(std::uint64_t lease);

 private:
  struct Pinned {
    std::uint64_t request = 0;
    Access access;
    bool abandoned = false;
    bool stranded = false;
  };
  struct Entry {
    std::vector<Pinned> pins;
    std::optional<Error> why_stranded;
    std::optional<Error> why_lost;
  };

  Obstacle WorstObstacle(std::span<const Access> accesses) const;
  Obstacle Wait(std::unique_lock<std::mutex>& lock, Obstacle tolerated,
                std::span<const Access> accesses, Deadline deadline, const std::stop_token& cancel);

  const Duration reconnect_wait_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::unordered_map<std::uint64_t, Entry> leases_;
  std::optional<Error> why_ended_;
  bool daemon_away_ = false;
};

}  // namespace tensorlease::internal
