// The page that the daemon registers with the upstream, to find out whether that still has its
// regions. No one else maps it, so it also shows whether the upstream's process is still there.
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

  // For an upstream that does not have it. Makes a new file unless the last is whole and unmapped.
  virtual Result<RegionAddress> Address() = 0;

  virtual bool IsMapped() const = 0;
  // Whether an upstream lives on that has been replaced since that time.
  virtual bool IsMappedByUpstreamReplacedSince(TimePoint time) = 0;
};

}  // namespace tensorlease::daemon
