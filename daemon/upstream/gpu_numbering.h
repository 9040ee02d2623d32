// Triton's API names a GPU by its number in Triton's own process, and does not say which GPU that
// is. A wrong number is seldom refused: with peer access the handle opens on the wrong GPU, and
// every byte then crosses between the two. So the number is worked out from Triton's environment
// where that can be read, and reported as an assumption where it cannot.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "base/scheduler.h"
#include "broker/memory.h"
#include "config/config.h"
#include "upstream/triton_process.h"

namespace tensorlease::daemon {

inline constexpr int kUnseenGpu = -1;

// Returns the other process's number for the GPU that is `our_number` here. Returns kUnseenGpu if
// that process cannot see it, and nothing if the number cannot be determined.
std::optional<int> TranslateGpuNumber(const std::string& uuid, int our_number,
                                      const GpuVisibility& ours, const GpuVisibility& theirs);

class GpuNumbering {
 public:
  // Triton is known by its mapping of `canary_file`.
  GpuNumbering(Scheduler& scheduler, const UpstreamConfig& config, std::string canary_file);

  // Gives a GPU lease's address as Triton must be told it, with the advice for a refusal.
  void Translate(RegionAddress address, Function<void(const RegionAddress&)> done);

  // Another Triton may have taken the last one's place.
  void Forget();

  void Report(v1::UpstreamStatus& status) const;

 private:
  struct Evidence {
    std::optional<ProcessFacts> daemon;
    std::optional<ProcessFacts> triton;
    std::string advice;
  };

  // Blocks.
  Evidence Gather() const;
  RegionAddress Apply(const Evidence& evidence, RegionAddress address);

  Scheduler& scheduler_;
  const std::string upstream_address_;
  const std::optional<uint32_t> upstream_user_;
  const std::string canary_file_;
  std::optional<Evidence> evidence_;
  uint64_t times_forgotten_ = 0;
  // By UUID.
  std::map<std::string, v1::UpstreamGpu> gpus_;
};

}  // namespace tensorlease::daemon
