// What /proc tells of Triton's process, which its API does not: its user, and which GPUs it sees.
// All of this blocks.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

namespace tensorlease::daemon {

// All that decides how a process numbers the GPUs.
struct GpuVisibility {
  // CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
  std::optional<std::string> devices;
  std::optional<std::string> order;
  // The files /dev/nvidiaN, of which a container may have only some.
  std::set<std::string> device_files;

  bool operator==(const GpuVisibility&) const = default;
};

struct ProcessFacts {
  uint32_t uid = 0;
  GpuVisibility gpus;

  bool operator==(const ProcessFacts&) const = default;
};

// `pid` is a number, or "self".
std::optional<ProcessFacts> ReadProcess(const std::string& pid);

// Finds the process that maps a file whose name contains `file_name`. Unless the daemon is root, it
// sees only processes of its own user and group. Returns nothing if several match and they differ.
std::optional<ProcessFacts> FindProcessMapping(const std::string& file_name);

// The user who listens at an address of this host.
std::optional<uint32_t> OwnerOfAddress(const std::string& address);

}  // namespace tensorlease::daemon
