#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "fork.h"
#include "gpu.h"
#include "pin_table.h"
#include "private_copy.h"
#include "tensorlease/lease.h"

namespace tensorlease::internal {

// A lease's memory, as this process has it mapped or imported.
struct Region {
  LeaseInfo info;
  std::shared_ptr<std::byte> memory;
  // Null for host memory.
  const Gpu* gpu = nullptr;
  // That of the session whose lease this is.
  PinTable* pins = nullptr;
  Origin origin;
  // The placement that was asked for, which a later request must match to reuse it.
  std::string cache_key;
  std::atomic<bool> reusable = false;
  // Whether the caller has had a device pointer into it, and so may have work queued on it.
  std::atomic<bool> exposed = false;
  // How many bytes its current user asked for, and the offset from which all bytes are zero.
  std::size_t asked_size = 0;
  std::size_t dirty_size = 0;
  PrivateCopy private_copy{*this};

  // Waits for the last user's kernels, on all streams. A kernel that ran after the memory was
  // closed would break the whole context. Do not call it on the connection's thread.
  void AwaitCallersWork();
  // Removes what earlier users left. No request and no view may be using it.
  void Zero();
};

// Keeps a region mapped and out of the cache, and its session's memory valid. Handles, tensors,
// views and unsettled requests each have one; the last to go gives the region back.
using Hold = std::shared_ptr<Region>;

enum class Whose : std::uint8_t { kOurs, kAnothers };

// Maps the first bytes of a lease's file. The last copy of the pointer unmaps them.
std::shared_ptr<std::byte> MapFile(const std::string& path, std::size_t byte_size, Whose lease);

}  // namespace tensorlease::internal
