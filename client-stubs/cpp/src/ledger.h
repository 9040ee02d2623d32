// Which bytes of a session's leases may be touched now.
//
// A request pins the ranges that it names, from before it is sent until it has settled. Whoever
// would conflict with a pin, be it the caller or a later request, waits for it. If a request can
// never be known to have settled, its pins are stranded, and a conflict is an error instead.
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

class Ledger {
 public:
  explicit Ledger(Duration reconnect_wait) : reconnect_wait_(reconnect_wait) {}

  // Says whether the accesses came clear by the deadline. Throws if they never will.
  bool Await(std::span<const Access> accesses, Deadline deadline = {});

  // Waits likewise and then pins them all at once. Throws kTimeout or kCancelled.
  void Pin(std::uint64_t request, std::span<const Access> accesses, Deadline deadline,
           const std::stop_token& cancel);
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
    bool stranded = false;
  };
  struct Entry {
    std::vector<Pinned> pins;
    std::optional<Error> why_stranded;
    std::optional<Error> why_lost;
  };

  bool AreClear(std::span<const Access> accesses) const;
  bool Wait(std::unique_lock<std::mutex>& lock, std::span<const Access> accesses, Deadline deadline,
            const std::stop_token& cancel);

  const Duration reconnect_wait_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::unordered_map<std::uint64_t, Entry> leases_;
  std::optional<Error> why_ended_;
  bool daemon_away_ = false;
};

}  // namespace tensorlease::internal
