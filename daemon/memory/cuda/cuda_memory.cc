// GPU regions: each is one cuMemAlloc allocation, exported by legacy CUDA IPC, which is the only
// kind that Triton can open.
//
// GPUs go by UUID, since each process numbers them by its own CUDA_VISIBLE_DEVICES. They are
// listed when the first GPU lease is asked for, so a daemon that serves only host memory never
// starts the driver.
#include "memory/cuda/cuda_memory.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/text.h"
#include "config/spelling.h"
#include "config/values.h"
#include "memory/cuda/absent_memory.h"
#include "memory/cuda/driver.h"
#include "memory/cuda/gpu.h"

namespace tensorlease::daemon {
namespace {

// Smaller allocations share a block with their neighbours, and an importer gets the whole block.
constexpr uint64_t kGranularity = uint64_t{2} << 20;

std::string FormatUuid(const CUuuid& uuid) {
  std::string text = "GPU";
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<uint8_t>(uuid.bytes[i]));
  }
  return text;
}

// As FormatUuid has it. nvidia-smi writes "MIG-" for an instance, and PyTorch no prefix at all.
std::string CanonicalUuid(const std::string& name) {
  const std::string text = Lowercase(name);
  constexpr size_t kPrefixSize = 4;
  const bool has_prefix = text.starts_with("gpu-") || text.starts_with("mig-");
  return "GPU-" + text.substr(has_prefix ? kPrefixSize : 0);
}

// In this process's order. The error is the driver's.
tl::expected<std::vector<std::shared_ptr<Gpu>>, CUresult> ListGpus(const CudaDriver& driver) {
  int count = 0;
  CUresult status = driver.init(0);
  if (status == CUDA_SUCCESS) {
    status = driver.device_get_count(&count);
  }
  if (status == CUDA_SUCCESS && count == 0) {
    status = CUDA_ERROR_NO_DEVICE;
  }
  std::vector<std::shared_ptr<Gpu>> gpus;
  for (int ordinal = 0; ordinal < count && status == CUDA_SUCCESS; ++ordinal) {
    CUdevice device = 0;
    CUuuid uuid{};
    status = driver.device_get(&device, ordinal);
    if (status == CUDA_SUCCESS) {
      status = driver.device_get_uuid(&uuid, device);
    }
    gpus.push_back(std::make_shared<Gpu>(driver, device, FormatUuid(uuid)));
  }
  if (status != CUDA_SUCCESS) {
    return tl::unexpected(status);
  }
  return gpus;
}

std::string AdviseOnClient(uint32_t uid) {
  if (uid == geteuid()) {
    return "This process must share its PID and IPC namespaces with the daemon";
  }
  return ValidUtf8(AdviseOneUser("This process", UserName(uid), UserName(geteuid())));
}

class CudaMemory final : public Memory {
 public:
  CudaMemory(const CudaDriver& driver, CudaConfig config)
      : driver_(driver), config_(std::move(config)) {}

  Result<Pool> Locate(const std::string& device) override {
    auto found = FindUsable(device);
    RETURN_IF_ERROR(found);
    return Pool{.kind = v1::MEMORY_KIND_CUDA,
                .name = found->gpu->Uuid(),
                .limit = found->limit,
                .granularity = kGranularity};
  }

  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override {
    auto found = FindUsable(allocation.pool.name);
    RETURN_IF_ERROR(found);
    return found->gpu->Allocate({.kind = v1::MEMORY_KIND_CUDA,
                                 .byte_size = allocation.byte_size,
                                 .upstream_ordinal = found->ordinal,
                                 .device = found->gpu->Uuid(),
                                 .configured_ordinal = found->configured_ordinal,
                                 .ipc_advice = AdviseOnClient(allocation.uid)});
  }

  std::string Problem() const override {
    const auto devices = Known();
    if (!devices) {
      return devices.error().message();
    }
    std::vector<std::string> problems;
    for (const Device& device : *devices) {
      if (std::string problem = device.gpu->Problem(); !problem.empty()) {
        problems.push_back(std::move(problem));
      }
    }
    return fmt::to_string(fmt::join(problems, " "));
  }

 private:
  struct Device {
    std::shared_ptr<Gpu> gpu;
    uint64_t limit = 0;
    int ordinal = 0;
    std::optional<int> configured_ordinal;
  };
  using Devices = std::vector<Device>;

  static Devices::iterator Find(Devices& devices, const std::string& name) {
    return std::ranges::find(devices, CanonicalUuid(name),
                             [](const Device& device) { return device.gpu->Uuid(); });
  }

  Result<Device> FindUsable(const std::string& name) {
    auto devices = Listed();
    RETURN_IF_ERROR(devices);
    const auto found = name.empty() ? devices->begin() : Find(*devices, name);
    if (found == devices->end()) {
      std::vector<std::string_view> uuids;
      for (const Device& device : *devices) {
        uuids.push_back(device.gpu->Uuid());
      }
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "the daemon sees no GPU {}, only {}. Name one by its UUID, or change the "
                  "daemon's CUDA_VISIBLE_DEVICES.",
                  Quoted(name), fmt::join(uuids, ", "));
    }
    if (const std::string problem = found->gpu->Problem(); !problem.empty()) {
      return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", problem);
    }
    return *found;
  }

  Result<Devices> Known() const {
    const std::scoped_lock lock(known_mutex_);
    return known_;
  }

  // Retries the driver until it reports GPUs, since the daemon may have started before it was
  // ready.
  Result<Devices> Listed() {
    const std::scoped_lock listing(listing_mutex_);
    if (auto known = Known(); known && !known->empty()) {
      return known;
    }
    auto devices = List();
    const std::scoped_lock lock(known_mutex_);
    known_ = devices;
    return devices;
  }

  Result<Devices> List() const {
    const auto gpus = ListGpus(driver_);
    if (!gpus) {
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "the CUDA driver finds no GPU: {}. Check nvidia-smi, the daemon's "
                  "CUDA_VISIBLE_DEVICES and its access to /dev/nvidia*.",
                  driver_.Describe(gpus.error()));
    }
    Devices devices;
    for (const std::shared_ptr<Gpu>& gpu : *gpus) {
      devices.push_back(
          {.gpu = gpu, .limit = config_.limit, .ordinal = static_cast<int>(devices.size())});
    }
    Configure(devices);
    return devices;
  }

  void Configure(Devices& devices) const {
    for (const auto& [name, settings] : config_.devices) {
      const auto found = Find(devices, name);
      if (found == devices.end()) {
        Log(Severity::kWarning, "cuda.devices names {}, which is not among the daemon's GPUs",
            Quoted(name));
        continue;
      }
      found->limit = settings.limit.value_or(found->limit);
      found->configured_ordinal = settings.upstream_ordinal;
    }
  }

  const CudaDriver driver_;
  const CudaConfig config_;

  // Held while the driver starts, which can take seconds.
  std::mutex listing_mutex_;
  // The loop takes this one, so it is never held across a CUDA call.
  mutable std::mutex known_mutex_;
  // Empty until the driver has been asked.
  Result<Devices> known_;
};

}  // namespace

std::unique_ptr<Memory> MakeCudaMemory(const CudaConfig& config) {
  const auto driver = CudaDriver::Load();
  if (!driver) {
    return std::make_unique<AbsentMemory>(driver.error().message());
  }
  return std::make_unique<CudaMemory>(*driver, config);
}

Result<std::unique_ptr<Backing>> OpenCudaLease(const v1::LeaseInfo& lease) {
  const auto driver = CudaDriver::Load();
  if (!driver) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "this process has no usable CUDA driver. Give its container the GPU");
  }
  for (const auto& gpu : ListGpus(*driver).value_or(std::vector<std::shared_ptr<Gpu>>())) {
    if (gpu->Uuid() == lease.device()) {
      return gpu->Open(lease);
    }
  }
  return Fail(v1::REASON_MEMORY_UNAVAILABLE,
              "this process cannot see {}. Check its CUDA_VISIBLE_DEVICES and its access to "
              "/dev/nvidia*",
              lease.device());
}

}  // namespace tensorlease::daemon
