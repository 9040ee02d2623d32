// Converts the caller's Layout to the daemon's, and leases memory for it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "session_keeper.h"
#include "tensorlease/lease.h"

namespace tensorlease::internal {

// What is the same for every Io of one Layout.
struct LeasePlan {
  // Plans the layout, or finds the plan in the cache.
  LeasePlan(std::shared_ptr<const ModelState> model, std::shared_ptr<Session> session,
            const Layout& wanted, Deadline deadline);

  // Queues for room until `room_by`.
  std::vector<Hold> LeaseParts(Deadline deadline, Deadline room_by) const;

  std::shared_ptr<const ModelState> model;
  std::shared_ptr<Session> session;
  bool split;
  // The generation of the session's LeasePlans when this was planned.
  std::uint64_t generation;
  std::shared_ptr<const v1::Layout> layout;
  std::shared_ptr<const v1::ModelInfo> info;
};

}  // namespace tensorlease::internal
