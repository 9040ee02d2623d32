// Takes a session's leases from the cache or the daemon, maps them, and later returns them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "deadline.h"
#include "lease_cache.h"
#include "region.h"
#include "tensorlease/client.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

class Session;

// A request keeps this until it has settled, to show that a host lease will then come back.
using LeaseClaim = std::shared_ptr<void>;

inline bool IsForWantOfRoom(const Error& error) {
  return error.reason() == Reason::kOutOfMemory || error.reason() == Reason::kQuotaExceeded;
}

class LeaseAllocator {
 public:
  using Granted = std::map<std::uint64_t, v1::MemoryKind>;

  LeaseAllocator(Session& session, const ConnectOptions& options)
      : session_(session), cache_(options.pool_bytes, options.pool_idle) {}
  ~LeaseAllocator();

  // Leases zeroed memory for the caller. If memory is short, waits up to `wait`.
  Hold AcquireZeroed(std::size_t byte_size, const v1::Placement& placement, Deadline deadline,
                     Duration wait);
  // Leases memory for one request. It is not zeroed, since the caller sees only what is
  // overwritten.
  Hold AcquireScratch(std::size_t byte_size, const v1::Placement& placement, Deadline deadline);
  // The same, but returns null if there is no room, while there is still time to do without.
  Hold AcquireIfFree(std::size_t byte_size, const v1::Placement& placement, Deadline deadline,
                     LeaseClaim& claim);
  // The same for host memory, but asks again for as long as earlier requests have claims.
  Hold AcquireInTurn(std::size_t byte_size, Deadline deadline, const std::stop_token& cancel,
                     LeaseClaim& claim);

  Granted granted();
  void Trim();
  void Lose(const v1::LeasesLost& event);
  // Marks as lost the leases that a resumed session does not have.
  void LoseAllBut(const v1::SessionOpened& opened);
  // For a session that is over. Host memory stays readable.
  void End(const Error& cause);
  // Empties the cache for good.
  void Close();
  // Gives back the GPU leases whose last hold went on the connection's thread, which cannot wait
  // for the program's kernels. On that thread it does nothing.
  void FinishPutOff();
  // Whether the daemon still needs to hear from us before it can free GPU memory.
  bool HasImports() const { return imports_ > 0; }

 private:
  Hold Reuse(std::size_t byte_size, const v1::Placement& placement);
  v1::LeaseInfo Ask(std::size_t byte_size, const v1::Placement& placement, Deadline deadline,
                    Duration wait);
  v1::LeaseInfo AskForRoom(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                           Deadline deadline, Duration wait);
  Hold LeaseAnew(std::size_t byte_size, const v1::Placement& placement, Fit fit, Deadline deadline,
                 Duration wait);
  bool PauseIfWaited(const v1::Placement& placement, const Error& error,
                     Clock::time_point asked_at);
  std::atomic<Clock::time_point>& PausedUntil(const v1::Placement& placement);
  void SendRelease(std::uint64_t id);
  void Forget(std::uint64_t id);
  void Lose(std::uint64_t id, const Error& cause);
  std::unique_ptr<Region> Map(const v1::LeaseInfo& info);
  Hold Lend(std::unique_ptr<Region> region);
  void GiveBack(std::unique_ptr<Region> region, bool forked_meanwhile);
  void Release(std::unique_ptr<Region> region);
  void Release(Regions regions);
  void ScheduleExpiry();

  Session& session_;
  LeaseCache cache_;
  std::atomic<bool> expiry_scheduled_ = false;
  std::atomic<int> imports_ = 0;
  // While a lease waits for memory, nothing is cached, since that could starve it.
  std::atomic<int> waiting_ = 0;
  std::atomic<Clock::time_point> host_paused_until_{};
  std::atomic<Clock::time_point> gpu_paused_until_{};
  const LeaseClaim claims_ = std::make_shared<char>();
  // One request at a time asks in turn, so that a lease that is being granted is not overlooked.
  std::mutex turn_;

  std::mutex mutex_;
  // Every lease from its reply until its release, mapped yet or not.
  Granted granted_;
  Regions put_off_;
};

}  // namespace tensorlease::internal
