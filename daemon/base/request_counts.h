#pragma once

#include <cstdint>

#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::daemon {

// A request that its caller cancelled has not failed.
inline uint64_t CountFailures(const v1::RequestCounts& counts) {
  return counts.refused() + counts.shed() + counts.timed_out() + counts.model_failed() +
         counts.upstream_lost();
}

inline uint64_t CountAll(const v1::RequestCounts& counts) {
  return counts.answered() + counts.cancelled() + CountFailures(counts);
}

}  // namespace tensorlease::daemon
