#pragma once

#include <functional>
#include <memory>
#include <string>

#include "broker/arithmetic.h"
#include "broker/memory.h"
#include "broker/session/session.h"

namespace tensorlease::daemon {

// What a lease is, and whose.
struct LeaseTerms {
  uint64_t AllocatedBytes() const { return RoundUp(byte_size, pool.granularity); }
  Allocation AllocationNamed(const std::string& name) const {
    return {.pool = pool,
            .name = name,
            .byte_size = AllocatedBytes(),
            .uid = is_staging ? 0 : owner->caller.uid,
            .is_optional = is_staging};
  }

  std::shared_ptr<Session> owner;
  Pool pool;
  uint64_t byte_size = 0;
  std::string fallback_reason;
  // A host lease may be granted before its registration has been answered.
  bool register_meanwhile = false;
  // The memory is the client's own. See client_regions.h.
  bool is_borrowed = false;
  // See staging.h. The client cannot open it, and the next daemon does not adopt it.
  bool is_staging = false;
};

// A lease that has been asked for.
struct LeaseOrder {
  // Its pool may be left out.
  LeaseTerms terms;
  v1::Placement placement;
  // Until when it may wait for room: by default, not at all.
  TimePoint deadline;
  // Whether its caller has gone. It may be null.
  std::function<bool()> given_up;
};

}  // namespace tensorlease::daemon
