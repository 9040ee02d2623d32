// Runs the broker among clients, faults and orders of events that are drawn from a seed, and checks
// the promises after every step. The same seed always gives the same run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tensorlease::daemon {

struct SimulationOptions {
  uint64_t seed = 0;
  // Breaks the upstream's side of the contract, to show that the checks can fail.
  bool upstream_skips_fences = false;
};

struct SimulationReport {
  // The first promise that was broken, if one was.
  std::optional<std::string> violation;
  uint64_t requests_served = 0;
};

SimulationReport Simulate(const SimulationOptions& options);

}  // namespace tensorlease::daemon
