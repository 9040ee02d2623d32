#include "gpu.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <deque>

#include "fork.h"
#include "messages.h"

namespace tensorlease::internal {
namespace {

// The few types of cuda.h that we need, so that the library builds without it.
using Status = int;
using DeviceAddress = std::uint64_t;
using Uuid = std::array<unsigned char, 16>;
struct IpcHandle {
  std::array<char, 64> bytes;
};

constexpr Status kSuccess = 0;
constexpr unsigned kLazyEnablePeerAccess = 1;
constexpr int kCaptureModeRelaxed = 2;

DeviceAddress AddressOf(const std::byte* pointer) {
  return std::bit_cast<DeviceAddress>(pointer);
}

// As nvidia-smi prints it: "GPU-" and 8, 4, 4, 4 and 12 digits.
std::string FormatUuid(const Uuid& uuid) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (std::size_t index = 0; index < uuid.size(); ++index) {
    if (index == 0 || index == 4 || index == 6 || index == 8 || index == 10) {
      text += '-';
    }
    text += kDigits[uuid[index] / 16];
    text += kDigits[uuid[index] % 16];
  }
  return text;
}

struct Driver {
  Status (*get_error_name)(Status, const char**);
  Status (*init)(unsigned);
  Status (*device_get_count)(int*);
  Status (*device_get)(int*, int);
  Status (*device_get_uuid)(Uuid*, int);
  Status (*primary_context_retain)(void**, int);
  Status (*context_push)(void*);
  Status (*context_pop)(void**);
  Status (*context_synchronize)();
  Status (*exchange_capture_mode)(int*);
  Status (*stream_synchronize)(void*);
  Status (*ipc_open)(DeviceAddress*, IpcHandle, unsigned);
  Status (*ipc_close)(DeviceAddress);
  Status (*allocate)(DeviceAddress*, std::size_t);
  Status (*deallocate)(DeviceAddress);
  Status (*fill)(DeviceAddress, unsigned char, std::size_t);
  Status (*copy_to_device)(DeviceAddress, const void*, std::size_t);
  Status (*copy_to_host)(void*, DeviceAddress, std::size_t);
  Status (*copy_on_device)(DeviceAddress, DeviceAddress, std::size_t);

  std::deque<Gpu> gpus;
  // Why the driver cannot be used, if it cannot.
  std::string problem;

  void Check(Status status, std::string_view attempt, const std::string& advice = {}) const {
    if (status == kSuccess) {
      return;
    }
    const char* name = nullptr;
    get_error_name(status, &name);
    throw Refusal(Reason::kMemoryUnavailable,
                  "CUDA failed to " + std::string(attempt) + ": " +
                      (name != nullptr ? name : "error " + std::to_string(status)) +
                      (advice.empty() ? "" : ". " + advice));
  }
};

void BindSymbols(Driver& driver) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    const std::string cause = dlerror();
    throw Refusal(Reason::kMemoryUnavailable, "this process has no CUDA driver: " + cause);
  }
  const auto bind = [library]<typename Function>(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    if (function == nullptr) {
      throw Refusal(Reason::kMemoryUnavailable,
                    std::string("the CUDA driver lacks ") + symbol + ". Upgrade it.");
    }
  };
  // Where a name has a suffix, the bare name resolves too, but to an older ABI.
  bind(driver.get_error_name, "cuGetErrorName");
  bind(driver.init, "cuInit");
  bind(driver.device_get_count, "cuDeviceGetCount");
  bind(driver.device_get, "cuDeviceGet");
  bind(driver.device_get_uuid, "cuDeviceGetUuid_v2");
  bind(driver.primary_context_retain, "cuDevicePrimaryCtxRetain");
  bind(driver.context_push, "cuCtxPushCurrent_v2");
  bind(driver.context_pop, "cuCtxPopCurrent_v2");
  bind(driver.context_synchronize, "cuCtxSynchronize");
  bind(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  bind(driver.stream_synchronize, "cuStreamSynchronize");
  bind(driver.ipc_open, "cuIpcOpenMemHandle_v2");
  bind(driver.ipc_close, "cuIpcCloseMemHandle");
  bind(driver.allocate, "cuMemAlloc_v2");
  bind(driver.deallocate, "cuMemFree_v2");
  bind(driver.fill, "cuMemsetD8_v2");
  bind(driver.copy_to_device, "cuMemcpyHtoD_v2");
  bind(driver.copy_to_host, "cuMemcpyDtoH_v2");
  bind(driver.copy_on_device, "cuMemcpyDtoD_v2");
}

void FindGpus(Driver& driver) {
  driver.Check(driver.init(0), "start");
  int count = 0;
  driver.Check(driver.device_get_count(&count), "count the GPUs");
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    Uuid uuid{};
    driver.Check(driver.device_get(&device, ordinal), "find a GPU");
    driver.Check(driver.device_get_uuid(&uuid, device), "identify a GPU");
    driver.gpus.emplace_back(ordinal, device, FormatUuid(uuid));
  }
}

const Driver& Cuda() {
  // Never destroyed: leases with static storage close their handles at exit.
  static const Driver* const driver = [] {
    auto* loaded = new Driver{};
    try {
      BindSymbols(*loaded);
      FindGpus(*loaded);
    } catch (const Error& error) {
      loaded->problem = error.what();
    }
    return loaded;
  }();
  if (!driver->problem.empty()) {
    throw Refusal(Reason::kMemoryUnavailable, driver->problem);
  }
  return *driver;
}

Error NotVisible(const std::string& gpu) {
  std::string visible;
  for (const Gpu& other : Cuda().gpus) {
    visible += (visible.empty() ? "" : ", ") + other.uuid();
  }
  return Refusal(Reason::kMemoryUnavailable, "this process cannot see " + gpu + "; it sees " +
                                                 (visible.empty() ? "none" : visible) +
                                                 ". Check CUDA_VISIBLE_DEVICES.");
}

}  // namespace

// Makes a GPU's primary context current for a scope. In the relaxed mode, this thread's calls do
// not spoil another's capture.
class Gpu::Current {
 public:
  explicit Current(const Gpu& gpu) {
    Cuda().Check(Cuda().context_push(gpu.Context()), "enter a context");
    Cuda().exchange_capture_mode(&capture_mode_);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    Cuda().exchange_capture_mode(&capture_mode_);
    void* popped = nullptr;
    Cuda().context_pop(&popped);
  }

 private:
  int capture_mode_ = kCaptureModeRelaxed;
};

const Gpu& Gpu::ByOrdinal(int ordinal) {
  if (ordinal < 0 || std::cmp_greater_equal(ordinal, Cuda().gpus.size())) {
    throw NotVisible("a GPU with the ordinal " + std::to_string(ordinal));
  }
  return Cuda().gpus[ordinal];
}

const Gpu& Gpu::ByUuid(std::string_view uuid) {
  const auto found = std::ranges::find(Cuda().gpus, uuid, &Gpu::uuid);
  if (found == Cuda().gpus.end()) {
    throw NotVisible(std::string(uuid));
  }
  return *found;
}

// The context is kept for good, as the CUDA runtime keeps it, since making one is slow. So it does
// no harm if two threads retain it at once.
void* Gpu::Context() const {
  void* context = context_;
  if (context == nullptr) {
    Cuda().Check(Cuda().primary_context_retain(&context, device_), "make a context on " + uuid_);
    context_ = context;
  }
  return context;
}

std::shared_ptr<std::byte> Gpu::Import(std::string_view ipc_handle,
                                       const std::string& advice) const {
  IpcHandle handle{};
  ipc_handle.copy(handle.bytes.data(), handle.bytes.size());
  const Current current(*this);
  DeviceAddress address = 0;
  Cuda().Check(Cuda().ipc_open(&address, handle, kLazyEnablePeerAccess), "open the daemon's memory",
               advice);
  return Own(address, Cuda().ipc_close);
}

std::shared_ptr<std::byte> Gpu::Allocate(std::size_t size) const {
  const Current current(*this);
  DeviceAddress address = 0;
  Cuda().Check(Cuda().allocate(&address, size),
               "allocate " + std::to_string(size) + " bytes on " + uuid_);
  return Own(address, Cuda().deallocate);
}

std::shared_ptr<std::byte> Gpu::Own(std::uint64_t address, int (*dispose)(std::uint64_t)) const {
  const auto let_go = [this, dispose, origin = Origin()](const std::byte* owned) {
    if (origin.inherited()) {
      return;
    }
    try {
      const Current current(*this);
      dispose(AddressOf(owned));
    } catch (const Error&) {
      return;  // The context is gone, as at exit, and its memory with it.
    }
  };
  return {std::bit_cast<std::byte*>(address), let_go};
}

void Gpu::AwaitStream(void* stream) const {
  const Current current(*this);
  Cuda().Check(Cuda().stream_synchronize(stream), "finish the work on a stream");
}

void Gpu::AwaitAllStreams() const {
  const Current current(*this);
  Cuda().Check(Cuda().context_synchronize(), "finish the work on a GPU");
}

void Gpu::Upload(std::byte* to, const std::byte* from, std::size_t size) const {
  const Current current(*this);
  Cuda().Check(Cuda().copy_to_device(AddressOf(to), from, size), "copy to a GPU");
  AwaitStream(nullptr);
}

void Gpu::Download(std::byte* to, const std::byte* from, std::size_t size) const {
  const Current current(*this);
  Cuda().Check(Cuda().copy_to_host(to, AddressOf(from), size), "copy from a GPU");
}

void Gpu::CopyWithin(std::byte* to, const std::byte* from, std::size_t size) const {
  const Current current(*this);
  Cuda().Check(Cuda().copy_on_device(AddressOf(to), AddressOf(from), size), "copy on a GPU");
  AwaitStream(nullptr);
}

void Gpu::Zero(std::byte* to, std::size_t size) const {
  const Current current(*this);
  Cuda().Check(Cuda().fill(AddressOf(to), 0, size), "zero memory on a GPU");
  AwaitStream(nullptr);
}

}  // namespace tensorlease::internal
