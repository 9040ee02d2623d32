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
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <vector>

#include "base/log.h"
#include "base/scheduler.h"
#include "base/text.h"
#include "config/spelling.h"
#include "config/values.h"
#include "memory/cuda/gpu.h"

namespace tensorlease::daemon {
namespace {

using GpuPtr = std::shared_ptr<Gpu>;
using Gpus = std::vector<GpuPtr>;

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

// Returns null if there is none. nvidia-smi writes "MIG-" for an instance, and PyTorch no prefix.
GpuPtr FindGpu(const Gpus& gpus, const std::string& name) {
  const std::string text = Lowercase(name);
  const bool has_prefix = text.starts_with("gpu-") || text.starts_with("mig-");
  const auto found = std::ranges::find(gpus, "GPU-" + text.substr(has_prefix ? 4 : 0), &Gpu::uuid);
  return found != gpus.end() ? *found : nullptr;
}

// In this process's order.
Result<Gpus> ListGpus() {
  RETURN_IF_ERROR(Cuda().loaded);
  int count = 0;
  CUresult status = Cuda().init(0);
  if (status == CUDA_SUCCESS) {
    status = Cuda().device_get_count(&count);
  }
  if (status == CUDA_SUCCESS && count == 0) {
    status = CUDA_ERROR_NO_DEVICE;
  }
  Gpus gpus;
  for (int ordinal = 0; ordinal < count && status == CUDA_SUCCESS; ++ordinal) {
    Gpu& gpu = *gpus.emplace_back(std::make_shared<Gpu>());
    CUuuid uuid{};
    status = Cuda().device_get(&gpu.device, ordinal);
    if (status == CUDA_SUCCESS) {
      status = Cuda().device_get_uuid(&uuid, gpu.device);
    }
    gpu.ordinal = ordinal;
    gpu.uuid = FormatUuid(uuid);
  }
  if (status != CUDA_SUCCESS) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "the CUDA driver finds no GPU: {}. Check nvidia-smi, the daemon's "
                "CUDA_VISIBLE_DEVICES and its access to /dev/nvidia*.",
                Cuda().Describe(status));
  }
  return gpus;
}

// Waits for the operation that was queued with this status.
CUresult WaitFor(CUresult queued) {
  return queued == CUDA_SUCCESS ? Cuda().ctx_synchronize() : queued;
}

class GpuRegion final : public Backing, Immovable {
 public:
  // `dispose` is the driver's function that frees or closes the memory.
  GpuRegion(GpuPtr gpu, CUdeviceptr base, CUresult (*dispose)(CUdeviceptr))
      : gpu_(std::move(gpu)), base_(base), dispose_(dispose) {}
  ~GpuRegion() override {
    if (const CUresult status = gpu_->Run([&] { return dispose_(base_); });
        status != CUDA_SUCCESS) {
      Log(Severity::kWarning, "memory on {} stays allocated until the daemon exits: {}", gpu_->uuid,
          Cuda().Describe(status));
    }
  }

  const RegionAddress& Address() const override { return address; }
  Result<> Verify() const override { return gpu_->Verify(); }

  Result<> Read(uint64_t offset, std::span<char> into) const override {
    return Copy(into.size(), "from",
                [&] { return Cuda().memcpy_to_host(into.data(), base_ + offset, into.size()); });
  }

  Result<> Write(uint64_t offset, std::span<const char> from) override {
    // A copy from pageable memory returns once it is staged, before it has reached the device.
    return Copy(from.size(), "to", [&] {
      return WaitFor(Cuda().memcpy_to_device(base_ + offset, from.data(), from.size()));
    });
  }

  RegionAddress address;

 private:
  // Fails with LEASE_LOST, or with INTERNAL if the error is not sticky.
  Result<> Copy(size_t bytes, const char* direction, absl::FunctionRef<CUresult()> copy) const {
    // Skip an empty copy. Its address may be just past the end, which the driver would refuse.
    const CUresult status = bytes == 0 ? CUDA_SUCCESS : gpu_->Run(copy);
    RETURN_IF_ERROR(Verify());
    if (status != CUDA_SUCCESS) {
      return Fail(v1::REASON_INTERNAL, "cannot copy {} {}: {}", direction, gpu_->uuid,
                  Cuda().Describe(status));
    }
    return {};
  }

  GpuPtr gpu_;
  CUdeviceptr base_;
  CUresult (*dispose_)(CUdeviceptr);
};

// Under MPS a GPU is usually in exclusive mode, and a process that misses the pipes is shut out.
std::string AdviseOnMps() {
  const char* setting = std::getenv("CUDA_MPS_PIPE_DIRECTORY");
  const std::filesystem::path folder = setting != nullptr ? setting : "/tmp/nvidia-mps";
  std::error_code error;
  if (std::filesystem::exists(folder / "control", error)) {
    return "Under MPS, all who use the GPU must run as one user.";
  }
  return fmt::format(
      "If it is shared through MPS, the daemon needs MPS's pipes, and finds none in {}: a private "
      "/tmp hides them. Mount that folder, or set CUDA_MPS_PIPE_DIRECTORY.",
      Quoted(folder.string()));
}

std::string AdviseOnClient(uint32_t uid) {
  if (uid == geteuid()) {
    return "This process must share its PID and IPC namespaces with the daemon";
  }
  return ValidUtf8(AdviseOneUser("This process", UserName(uid), UserName(geteuid())));
}

Failure CannotAllocate(Gpu& gpu, uint64_t byte_size, CUresult status) {
  const std::string size = FormatBytes(byte_size);
  if (!gpu.Verify()) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", gpu.Problem());
  }
  if (status != CUDA_ERROR_OUT_OF_MEMORY) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "cannot lease {} on {}: {}. Check with nvidia-smi that the GPU is healthy, and "
                "that its compute mode lets several processes use it. {}",
                size, gpu.uuid, Cuda().Describe(status), AdviseOnMps());
  }
  size_t free = 0;
  size_t total = 0;
  const bool known = gpu.Run([&] { return Cuda().mem_get_info(&free, &total); }) == CUDA_SUCCESS;
  const std::string room = known
                               ? fmt::format("{} of {} free", FormatBytes(free), FormatBytes(total))
                               : "no room for the daemon's CUDA context";
  return Fail(
      v1::REASON_OUT_OF_MEMORY,
      "cannot lease {}: {} has {}. Release leases, or see in nvidia-smi who holds the rest.", size,
      gpu.uuid, room);
}

Failure CannotExport(Gpu& gpu, CUresult status) {
  const std::string problem = fmt::format(
      "{} cannot share memory between processes: {}. Some GPUs, such as Jetson's, have no CUDA "
      "IPC: use host memory there.",
      gpu.uuid, Cuda().Describe(status));
  if (status == CUDA_ERROR_NOT_SUPPORTED) {
    gpu.SetProblem(problem, /*lost=*/false);
  }
  return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", gpu.Verify() ? problem : gpu.Problem());
}

class CudaMemory final : public Memory {
 public:
  explicit CudaMemory(CudaConfig config) : config_(std::move(config)) {}

  Result<Pool> Locate(const std::string& device) override {
    ASSIGN_OR_RETURN(gpu, FindUsable(device));
    return Pool{.kind = v1::MEMORY_KIND_CUDA,
                .name = gpu->uuid,
                .limit = gpu->settings.limit.value_or(config_.limit),
                .granularity = kGranularity};
  }

  Result<std::unique_ptr<Backing>> Allocate(const Allocation& allocation) override {
    ASSIGN_OR_RETURN(gpu, FindUsable(allocation.pool.name));
    const uint64_t size = allocation.byte_size;
    CUdeviceptr base = 0;
    CUresult status = gpu->Run([&] { return Cuda().mem_alloc(&base, size); });
    if (status != CUDA_SUCCESS) {
      return CannotAllocate(*gpu, size, status);
    }
    auto region = std::make_unique<GpuRegion>(gpu, base, Cuda().mem_free);
    // New memory holds whatever its last owner left there.
    status = gpu->Run([&] { return WaitFor(Cuda().memset_d8(base, 0, size)); });
    if (status != CUDA_SUCCESS) {
      return CannotAllocate(*gpu, size, status);
    }
    CUipcMemHandle handle{};
    status = gpu->Run([&] { return Cuda().ipc_get_mem_handle(&handle, base); });
    if (status != CUDA_SUCCESS) {
      return CannotExport(*gpu, status);
    }
    region->address = {.kind = v1::MEMORY_KIND_CUDA,
                       .byte_size = size,
                       .ipc_handle = std::string(handle.reserved, sizeof handle.reserved),
                       .upstream_ordinal = gpu->ordinal,
                       .device = gpu->uuid,
                       .configured_ordinal = gpu->settings.upstream_ordinal,
                       .ipc_advice = AdviseOnClient(allocation.uid)};
    return region;
  }

  std::string Problem() const override {
    const std::scoped_lock lock(known_mutex_);
    if (!known_) {
      return known_.error().message();
    }
    std::vector<std::string> problems;
    std::ranges::transform(*known_, std::back_inserter(problems), &Gpu::Problem);
    std::erase(problems, "");
    return fmt::to_string(fmt::join(problems, " "));
  }

 private:
  Result<GpuPtr> FindUsable(const std::string& name) {
    ASSIGN_OR_RETURN(gpus, Listed());
    GpuPtr gpu = name.empty() ? gpus.front() : FindGpu(gpus, name);
    if (gpu == nullptr) {
      std::vector<std::string> uuids;
      std::ranges::transform(gpus, std::back_inserter(uuids), &Gpu::uuid);
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "the daemon sees no GPU {}, only {}. Name one by its UUID, or change the "
                  "daemon's CUDA_VISIBLE_DEVICES.",
                  Quoted(name), fmt::join(uuids, ", "));
    }
    if (const std::string problem = gpu->Problem(); !problem.empty()) {
      return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", problem);
    }
    return gpu;
  }

  // Retries the driver until it reports GPUs, since the daemon may have started before it was
  // ready.
  Result<Gpus> Listed() {
    const std::scoped_lock listing(listing_mutex_);
    if (!known_ || known_->empty()) {
      Result<Gpus> gpus =
          ListGpus().map([this](Gpus listed) { return Configure(std::move(listed)); });
      const std::scoped_lock lock(known_mutex_);
      known_ = std::move(gpus);
    }
    return known_;
  }

  Gpus Configure(Gpus gpus) const {
    for (const auto& [name, settings] : config_.devices) {
      if (const GpuPtr gpu = FindGpu(gpus, name)) {
        gpu->settings = settings;
      } else {
        Log(Severity::kWarning, "cuda.devices names {}, which is not among the daemon's GPUs",
            Quoted(name));
      }
    }
    return gpus;
  }

  const CudaConfig config_;
  // Held while the driver starts, which can take seconds.
  std::mutex listing_mutex_;
  // The loop takes this one, so it is never held across a CUDA call.
  mutable std::mutex known_mutex_;
  // Empty until the driver has been asked. Changing it takes both mutexes.
  Result<Gpus> known_ = Cuda().loaded.map([] { return Gpus(); });
};

}  // namespace

std::unique_ptr<Memory> MakeCudaMemory(const CudaConfig& config) {
  return std::make_unique<CudaMemory>(config);
}

Result<std::unique_ptr<Backing>> OpenCudaLease(const v1::LeaseInfo& lease) {
  if (!Cuda().loaded) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "this process has no usable CUDA driver. Give its container the GPU");
  }
  const GpuPtr gpu = FindGpu(ListGpus().value_or(Gpus()), lease.device());
  if (gpu == nullptr) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "this process cannot see {}. Check its CUDA_VISIBLE_DEVICES and its access to "
                "/dev/nvidia*",
                lease.device());
  }
  if (const CUresult retained = gpu->RetainContext(); retained != CUDA_SUCCESS) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this process cannot make a context on {}: {}",
                gpu->uuid, Cuda().Describe(retained));
  }
  CUipcMemHandle handle{};
  lease.cuda_ipc_handle().copy(handle.reserved, sizeof handle.reserved);
  CUdeviceptr base = 0;
  const CUresult opened = gpu->Run([&] {
    return Cuda().ipc_open_mem_handle(&base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  });
  if (opened != CUDA_SUCCESS) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this process cannot open the lease: {}. {}",
                Cuda().Describe(opened), lease.cuda_ipc_advice());
  }
  return std::make_unique<GpuRegion>(gpu, base, Cuda().ipc_close_mem_handle);
}

}  // namespace tensorlease::daemon
