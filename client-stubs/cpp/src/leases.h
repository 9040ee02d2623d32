// A session's leases: from the pool or the daemon, mapped, and in the end given back to either.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "deadline.h"
#include "pool.h"
#include "region.h"
#include "tensorlease/client.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

class Session;

class Leases {
 public:
  Leases(Session& session, const ConnectOptions& options)
      : session_(session), pool_(options.pool_bytes, options.pool_idle) {}

  Hold Acquire(std::size_t byte_size, const v1::Placement& placement, Fit fit, Deadline deadline);
  // Takes charge of a lease that the daemon made for an output. If that fails, it is released.
  Hold Adopt(const v1::LeaseInfo& info);

  void Trim();
  void Lose(const v1::LeasesLost& event);
  // Empties the pool for good.
  void Close();
  // Whether the daemon still needs to hear from us before it can free GPU memory.
  bool HasImports() const { return imports_ > 0; }

 private:
  v1::LeaseInfo Ask(std::size_t byte_size, const v1::Placement& placement, Deadline deadline);
  v1::LeaseInfo AskPatiently(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                             Deadline deadline);
  std::unique_ptr<Region> LeaseAnew(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                                    Deadline deadline);
  std::unique_ptr<Region> Map(const v1::LeaseInfo& info);
  Hold Lend(std::unique_ptr<Region> region);
  void GiveBack(std::unique_ptr<Region> region, bool forked_meanwhile);
  void Release(std::unique_ptr<Region> region);
  void Release(Regions regions);
  void SendRelease(std::uint64_t id);
  void ScheduleExpiry();

  Session& session_;
  Pool pool_;
  std::atomic<bool> expiry_scheduled_ = false;
  std::atomic<bool> session_over_ = false;
  std::atomic<int> imports_ = 0;
};

}  // namespace tensorlease::internal
