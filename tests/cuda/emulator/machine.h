// The emulated machine: two GPUs, and all that processes share of them.
//
// It is the folder that EMULATED_CUDA_DIR names, which tests read and write too
// (harness/emulation.py):
//
//   memory/DEVICE-ID   the bytes of one allocation
//   locks              a byte range for each allocation. Its exporter holds a lock on one byte and
//                      its importers on the next, so the kernel notices when either dies
//   calls              a line for each call: pid, thread, function, device, status
//   violations         a line for each rule that was broken
//   faults/FUNCTION    "PID STATUS STICKY": makes that function fail, or stall if STATUS is -1
//   switches/NAME      if it exists, changes a behaviour: see Switch
#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace cuda_emulator {

inline constexpr int kDeviceCount = 2;
inline constexpr size_t kDeviceSize = size_t{256} << 20;
inline constexpr int kNoDevice = -1;

// What an IPC handle holds. `device` is the machine's number, whatever a process calls it.
struct AllocationId {
  uint64_t number = 0;
  int device = 0;

  bool operator==(const AllocationId&) const = default;
};

enum class Role : uint8_t { kExporter, kImporter };

// Behaviours that depend on the host, or that only a GPU can settle. All are off by default.
enum class Switch : uint8_t {
  // "ipc-between-users": a handle opens whatever the two uids are.
  kIpcBetweenUsers,
  // "no-peer-access": the GPUs cannot reach each other's memory.
  kNoPeerAccess,
  // "mps": the GPUs are in exclusive mode, and held by an MPS server.
  kMps,
};

struct Fault {
  CUresult status = CUDA_SUCCESS;
  bool sticky = false;
};

CUuuid UuidOf(int device);

// The machine's devices in the order of CUDA_VISIBLE_DEVICES.
std::vector<int> VisibleDevices();

class Machine {
 public:
  Machine();

  void RecordCall(std::string_view function, int device, CUresult status) const;
  void RecordViolation(std::string_view function, std::string_view rule) const;

  // The fault injected into this process's calls of a function. Waits while that is a stall.
  std::optional<Fault> InjectedFault(std::string_view function) const;

  bool IsOn(Switch which) const;

  // Its owner is the allocation's.
  std::filesystem::path FileOf(AllocationId id) const;
  size_t FreeBytes(int device) const;

  void Hold(AllocationId id, Role role);
  void LetGo(AllocationId id, Role role);
  bool Holds(AllocationId id, Role role) const;
  // A live process, this one included, that holds the allocation in that role.
  std::optional<pid_t> Holder(AllocationId id, Role role) const;

 private:
  int Open(const char* name) const;

  std::filesystem::path folder_;
  int calls_;
  int violations_;
  // Never closed: closing any descriptor of a file drops all of a process's locks on it.
  int locks_;
  // The kernel does not show a process its own locks. These are their offsets.
  std::set<off_t> held_;
};

// Whether this process can reach an MPS server's pipes.
bool SeesMpsPipes();

// Ends the process if the emulation itself fails.
void Require(bool succeeded, const char* what);

}  // namespace cuda_emulator
