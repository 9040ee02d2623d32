// A one-page region that the daemon registers to detect when the upstream has lost its regions.
// Only the upstream maps it, so it also shows whether the upstream's process is still alive.
#pragma once

#include <string>

#include "base/duration.h"
#include "broker/memory.h"

namespace tensorlease::daemon {

class Canary {
 public:
  virtual ~Canary() = default;

  // What to register it as.
  virtual const std::string& RegionName() const = 0;

  // Returns the address to register. Creates a new file unless the last one is intact and unmapped.
  virtual Result<RegionAddress> Address() = 0;

  virtual bool IsMapped() const = 0;
  // Whether an upstream that was replaced after `time` is still running.
  virtual bool IsMappedByUpstreamReplacedSince(TimePoint time) = 0;
};

}  // namespace tensorlease::daemon
