// What the broker needs of memory.
//
// Methods marked "blocks" are called only through the Scheduler's workers, and so from several
// threads at once. The rest are called on the loop and must return at once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "base/result.h"

namespace tensorlease::daemon {

inline constexpr const char* kHostPool = "host";
// Each engine sizes /dev/shm in its own way, and the daemon cannot tell which one runs it.
inline constexpr const char* kHowToEnlargeShm =
    "raise the emptyDir's sizeLimit in a pod or the volume's size in Compose, or raise --shm-size "
    "with docker run";

// The memory that regions are allocated from: the host's, or one GPU's.
struct Pool {
  // HOST or CUDA.
  v1::MemoryKind kind = v1::MEMORY_KIND_HOST;
  // kHostPool, or the GPU's UUID.
  std::string name;
  // The most bytes that may be leased from it; 0 for no limit.
  uint64_t limit = 0;
  // Regions are whole multiples of this.
  uint64_t granularity = 1;
};

// How another process reaches a region.
struct RegionAddress {
  bool HasSameBytes(const RegionAddress& other) const {
    return inode == other.inode && path == other.path && ipc_handle == other.ipc_handle;
  }

  v1::MemoryKind kind = v1::MEMORY_KIND_HOST;
  uint64_t byte_size = 0;
  // HOST: the file, and its name for shm_open.
  std::string path;
  std::string key;
  uint64_t inode = 0;
  // CUDA: the handle, and the GPU's number in the upstream's process.
  std::string ipc_handle;
  int upstream_ordinal = 0;
  // CUDA: the GPU's UUID. Until GpuNumbering translates it, `upstream_ordinal` is the daemon's
  // number.
  std::string device;
  std::optional<int> configured_ordinal;
  // CUDA: the likely cause and fix to report if a process cannot open this address.
  std::string ipc_advice;
};

// NVIDIA's open kernel modules share GPU memory only between processes with the same effective uid,
// even for root. We have not confirmed that on a GPU, so we use it only to explain failures.
inline std::string AdviseOneUser(const char* who, const std::string& user,
                                 const std::string& daemons_user) {
  return fmt::format(
      "{} runs as user {} and the daemon as {}, but CUDA IPC very likely needs one uid. Run "
      "Triton, the daemon and its GPU clients as one user: gpu.md has the set-ups",
      who, user, daemons_user);
}

// The bytes behind a region. Destroying it frees them, and blocks.
class Backing {
 public:
  virtual ~Backing() = default;

  virtual const RegionAddress& Address() const = 0;

  // Fails with LEASE_LOST if the memory is no longer all there.
  virtual Result<> Verify() const = 0;
  // The same, and also if the address no longer leads to it.
  virtual Result<> VerifyAddress() const { return Verify(); }

  // Both block. The broker has checked the range.
  virtual Result<> Read(uint64_t offset, std::span<char> into) const = 0;
  virtual Result<> Write(uint64_t offset, std::span<const char> from) = 0;

  // Whether another process has it open or mapped. False where the kernel does not say.
  virtual bool IsOpenElsewhere() const { return false; }

  // Frees the pages while the upstream still maps them. A later read gets zeros and allocates pages
  // again, so the returned function frees them again. It may be empty, and may outlive this object.
  // Both block.
  virtual std::function<void()> DropPages() { return {}; }

  // Unlinks a client's own file. The daemon's files are unlinked by the destructor.
  virtual Result<> RemoveFile() { return {}; }
};

// The name of the file that a key for shm_open leads to.
inline std::string WithoutSlashes(const std::string& key) {
  return key.substr(std::min(key.find_first_not_of('/'), key.size()));
}

// Opens a file that a client owns, whole, by its key for shm_open. Fails with LEASE_UNKNOWN if
// there is none, and with PERMISSION_DENIED if it is not that user's to lend.
using FileOpener =
    std::function<Result<std::unique_ptr<Backing>>(const std::string& key, uint32_t uid)>;

struct Allocation {
  Pool pool;
  // Never used before. It has no slash.
  std::string name;
  // A multiple of the pool's granularity.
  uint64_t byte_size = 0;
  // The client that may open it.
  uint32_t uid = 0;
  // If set, the allocation is refused unless plenty of memory is free.
  bool is_optional = false;
};

// One kind of memory.
class Memory {
 public:
  virtual ~Memory() = default;

  // Finds the pool on a device, or on the default one if the name is empty. For GPUs it blocks, and
  // may fail with MEMORY_UNAVAILABLE.
  virtual Result<Pool> Locate(const std::string& device) = 0;

  // Returns zeroed memory that cannot fault. Fails with OUT_OF_MEMORY, or with MEMORY_UNAVAILABLE
  // if this kind cannot be shared here. Blocks.
  virtual Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) = 0;

  // Opens a region that the last daemon left, if it is still the same and whole. Blocks.
  virtual Result<std::unique_ptr<Backing>> Adopt(const Allocation& /*allocation*/,
                                                 uint64_t /*inode*/) {
    return Fail(v1::REASON_LEASE_LOST, "this kind of memory cannot be adopted");
  }

  // Why this kind of memory is unavailable, or empty if no problem is known.
  virtual std::string Problem() const { return {}; }
};

}  // namespace tensorlease::daemon
