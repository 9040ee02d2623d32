// Triton's API names a GPU by its number in Triton's own process, and does not say which GPU that
// is. A wrong number is seldom refused: with peer access the handle opens on the wrong GPU, and
// every byte then crosses between the two. So the number is worked out from Triton's environment
// where that can be read, and reported as an assumption where it cannot.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "broker/memory.h"

namespace tensorlease::daemon {

class Triton;

// All that decides how a process numbers the GPUs.
struct GpuVisibility {
  // CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
  std::optional<std::string> devices;
  std::optional<std::string> order;
  // The files /dev/nvidiaN, of which a container may have only some.
  std::set<std::string> device_files;

  bool operator==(const GpuVisibility&) const = default;
};

inline constexpr int kUnseenGpu = -1;

// Returns the other process's number for the GPU that is `our_number` here. Returns kUnseenGpu if
// that process cannot see it, and nothing if the number cannot be determined.
std::optional<int> TranslateGpuNumber(const std::string& uuid, int our_number,
                                      const GpuVisibility& ours, const GpuVisibility& theirs);

class GpuNumbering {
 public:
  explicit GpuNumbering(Triton& triton) : triton_(triton) {}

  // Gives a GPU lease's address as Triton must be told it, with the advice for a refusal.
  void Translate(RegionAddress address, Function<void(const RegionAddress&)> done);

  // Another Triton may have taken the last one's place.
  void Forget() { evidence_.reset(); }

  void Report(v1::UpstreamStatus& status) const;

 private:
  struct Evidence;

  Triton& triton_;
  std::shared_ptr<Evidence> evidence_;
  // By UUID.
  std::map<std::string, v1::UpstreamGpu> gpus_;
};

}  // namespace tensorlease::daemon
