#include "machine.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

namespace cuda_emulator {
namespace {

// As nvidia-smi would print UuidOf.
constexpr std::array<std::string_view, kDeviceCount> kUuidTexts = {
    "GPU-e0010203-0405-0607-0809-0a0b0c0d0e0f", "GPU-e1010203-0405-0607-0809-0a0b0c0d0e0f"};
constexpr int kStall = -1;

const char* Environment(const char* name) {
  return std::getenv(name);
}

std::filesystem::path Folder() {
  const char* folder = Environment("EMULATED_CUDA_DIR");
  Require(folder != nullptr, "EMULATED_CUDA_DIR is not set");
  return folder;
}

int DeviceNamed(const std::string& entry) {
  for (int device = 0; device < kDeviceCount; ++device) {
    const bool by_uuid = entry.starts_with("GPU-") && kUuidTexts.at(device).starts_with(entry);
    if (by_uuid || entry == std::to_string(device)) {
      return device;
    }
  }
  return kNoDevice;
}

struct flock LockOf(AllocationId id, Role role, decltype(flock::l_type) type) {
  const auto start = static_cast<off_t>((2 * id.number) + static_cast<uint64_t>(role));
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = 1, .l_pid = 0};
}

// One write to a file opened for appending, so that lines of different processes never mix.
void Append(int file, const std::ostringstream& line) {
  const std::string text = line.str() + '\n';
  Require(write(file, text.data(), text.size()) == static_cast<ssize_t>(text.size()), "write");
}

}  // namespace

void Require(bool succeeded, const char* what) {
  if (!succeeded) {
    std::perror((std::string("emulated CUDA: ") + what).c_str());
    std::abort();
  }
}

CUuuid UuidOf(int device) {
  CUuuid uuid{};
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    uuid.bytes[i] = static_cast<char>(i == 0 ? 0xe0 + device : i);
  }
  return uuid;
}

std::vector<int> VisibleDevices() {
  const char* setting = Environment("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(setting == nullptr ? "0,1" : setting);
  std::vector<int> devices;
  for (std::string entry; std::getline(entries, entry, ',');) {
    const int device = DeviceNamed(entry);
    if (device == kNoDevice || std::ranges::count(devices, device) != 0) {
      break;  // The real driver, too, ignores a bad entry and all after it.
    }
    devices.push_back(device);
  }
  return devices;
}

bool SeesMpsPipes() {
  const char* setting = Environment("CUDA_MPS_PIPE_DIRECTORY");
  const std::filesystem::path folder = setting == nullptr ? "/tmp/nvidia-mps" : setting;
  std::error_code hidden;
  return std::filesystem::exists(folder / "control", hidden);
}

Machine::Machine()
    : folder_(Folder()),
      calls_(Open("calls")),
      violations_(Open("violations")),
      locks_(Open("locks")) {}

int Machine::Open(const char* name) const {
  const int file = open((folder_ / name).c_str(), O_RDWR | O_APPEND | O_CLOEXEC);
  Require(file >= 0, name);
  return file;
}

void Machine::RecordCall(std::string_view function, int device, CUresult status) const {
  std::ostringstream line;
  line << getpid() << ' ' << gettid() << ' ' << function << ' ' << device << ' ' << status;
  Append(calls_, line);
}

void Machine::RecordViolation(std::string_view function, std::string_view rule) const {
  std::ostringstream line;
  line << function << " in process " << getpid() << ": " << rule;
  Append(violations_, line);
}

std::optional<Fault> Machine::InjectedFault(std::string_view function) const {
  for (bool stalled = false;; stalled = true) {
    std::ifstream file(folder_ / "faults" / function);
    pid_t pid = 0;
    int status = 0;
    bool sticky = false;
    if (!(file >> pid >> status >> sticky) || pid != getpid()) {
      return std::nullopt;
    }
    if (status != kStall) {
      return Fault{.status = static_cast<CUresult>(status), .sticky = sticky};
    }
    if (!stalled) {
      RecordCall("stall", kNoDevice, CUDA_SUCCESS);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

bool Machine::IsOn(Switch which) const {
  constexpr std::array kNames = {"ipc-between-users", "no-peer-access", "mps"};
  return std::filesystem::exists(folder_ / "switches" / kNames.at(static_cast<size_t>(which)));
}

std::filesystem::path Machine::FileOf(AllocationId id) const {
  return folder_ / "memory" / (std::to_string(id.device) + '-' + std::to_string(id.number));
}

size_t Machine::FreeBytes(int device) const {
  size_t used = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder_ / "memory")) {
    AllocationId id;
    char dash = 0;
    std::istringstream(file.path().filename()) >> id.device >> dash >> id.number;
    std::error_code freed_meanwhile;
    const size_t size = file.file_size(freed_meanwhile);
    if (id.device == device && !freed_meanwhile && Holder(id, Role::kExporter)) {
      used += size;
    }
  }
  return kDeviceSize - std::min(used, kDeviceSize);
}

void Machine::Hold(AllocationId id, Role role) {
  struct flock lock = LockOf(id, role, F_RDLCK);
  Require(fcntl(locks_, F_SETLK, &lock) == 0, "lock");
  held_.insert(lock.l_start);
}

void Machine::LetGo(AllocationId id, Role role) {
  struct flock lock = LockOf(id, role, F_UNLCK);
  Require(fcntl(locks_, F_SETLK, &lock) == 0, "unlock");
  held_.erase(lock.l_start);
}

bool Machine::Holds(AllocationId id, Role role) const {
  return held_.contains(LockOf(id, role, F_RDLCK).l_start);
}

std::optional<pid_t> Machine::Holder(AllocationId id, Role role) const {
  if (Holds(id, role)) {
    return getpid();
  }
  struct flock lock = LockOf(id, role, F_WRLCK);
  Require(fcntl(locks_, F_GETLK, &lock) == 0, "test a lock");
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock.l_pid);
}

}  // namespace cuda_emulator
