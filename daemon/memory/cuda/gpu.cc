#include "memory/cuda/gpu.h"

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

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

}  // namespace

class Gpu::Region final : public Backing {
 public:
  // `dispose` is the driver's function that frees or closes the memory.
  Region(std::shared_ptr<Gpu> gpu, CUdeviceptr base, CUresult (*dispose)(CUdeviceptr))
      : gpu_(std::move(gpu)), base_(base), dispose_(dispose) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() override {
    const CUresult status = gpu_->Run([&] { return dispose_(base_); });
    if (status != CUDA_SUCCESS) {
      Log(Severity::kWarning, "memory on {} stays allocated until the daemon exits: {}",
          gpu_->uuid_, gpu_->driver_.Describe(status));
    }
  }

  const RegionAddress& Address() const override { return address; }
  Result<> Verify() const override { return gpu_->Verify(); }

  Result<> Read(uint64_t offset, std::span<char> into) const override {
    return Copy(into.size(), "from", [&] {
      return gpu_->driver_.memcpy_to_host(into.data(), base_ + offset, into.size());
    });
  }

  Result<> Write(uint64_t offset, std::span<const char> from) override {
    // A copy from pageable memory returns once it is staged, before it has reached the device.
    return Copy(from.size(), "to", [&, &driver = gpu_->driver_] {
      const CUresult staged = driver.memcpy_to_device(base_ + offset, from.data(), from.size());
      return staged == CUDA_SUCCESS ? driver.ctx_synchronize() : staged;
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
      return Fail(v1::REASON_INTERNAL, "cannot copy {} {}: {}", direction, gpu_->uuid_,
                  gpu_->driver_.Describe(status));
    }
    return {};
  }

  std::shared_ptr<Gpu> gpu_;
  CUdeviceptr base_;
  CUresult (*dispose_)(CUdeviceptr);
};

Gpu::Gpu(const CudaDriver& driver, CUdevice device, std::string uuid)
    : driver_(driver), device_(device), uuid_(std::move(uuid)) {}

Result<> Gpu::Verify() const {
  const std::scoped_lock lock(health_mutex_);
  if (lost_) {
    return Fail(v1::REASON_LEASE_LOST, "{}", problem_);
  }
  return {};
}

std::string Gpu::Problem() const {
  const std::scoped_lock lock(health_mutex_);
  return problem_;
}

Result<std::unique_ptr<Backing>> Gpu::Allocate(RegionAddress address) {
  const uint64_t byte_size = address.byte_size;
  CUdeviceptr allocation = 0;
  const CUresult allocated = Run([&] { return driver_.mem_alloc(&allocation, byte_size); });
  if (allocated != CUDA_SUCCESS) {
    return CannotAllocate(byte_size, allocated);
  }
  auto region = std::make_unique<Region>(shared_from_this(), allocation, driver_.mem_free);
  // New memory holds whatever its last owner left there.
  const CUresult zeroed = Run([&] {
    const CUresult queued = driver_.memset_d8(allocation, 0, byte_size);
    return queued == CUDA_SUCCESS ? driver_.ctx_synchronize() : queued;
  });
  if (zeroed != CUDA_SUCCESS) {
    return CannotAllocate(byte_size, zeroed);
  }
  CUipcMemHandle handle{};
  const CUresult exported = Run([&] { return driver_.ipc_get_mem_handle(&handle, allocation); });
  if (exported != CUDA_SUCCESS) {
    return CannotExport(exported);
  }
  address.ipc_handle.assign(handle.reserved, sizeof handle.reserved);
  region->address = std::move(address);
  return region;
}

Result<std::unique_ptr<Backing>> Gpu::Open(const v1::LeaseInfo& lease) {
  CUcontext context = nullptr;
  if (const CUresult retained = RetainContext(context); retained != CUDA_SUCCESS) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this process cannot make a context on {}: {}",
                uuid_, driver_.Describe(retained));
  }
  CUipcMemHandle handle{};
  lease.cuda_ipc_handle().copy(handle.reserved, sizeof handle.reserved);
  CUdeviceptr base = 0;
  const CUresult opened = Run([&] {
    return driver_.ipc_open_mem_handle(&base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  });
  if (opened != CUDA_SUCCESS) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "this process cannot open the lease: {}. {}",
                driver_.Describe(opened), lease.cuda_ipc_advice());
  }
  return std::make_unique<Region>(shared_from_this(), base, driver_.ipc_close_mem_handle);
}

Failure Gpu::CannotExport(CUresult status) {
  const std::string problem = fmt::format(
      "{} cannot share memory between processes: {}. Some GPUs, such as Jetson's, have no CUDA "
      "IPC: use host memory there.",
      uuid_, driver_.Describe(status));
  if (status == CUDA_ERROR_NOT_SUPPORTED) {
    SetProblem(problem, /*lost=*/false);
  }
  return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", Verify() ? problem : Problem());
}

CUresult Gpu::Run(absl::FunctionRef<CUresult()> operation) {
  CUcontext context = nullptr;
  if (const CUresult retained = RetainContext(context); retained != CUDA_SUCCESS) {
    return retained;
  }
  CUresult status = driver_.ctx_push_current(context);
  CUresult health = status;
  if (status == CUDA_SUCCESS) {
    status = operation();
    health = status == CUDA_SUCCESS ? status : driver_.ctx_synchronize();
    driver_.ctx_pop_current(&context);
  }
  if (health != CUDA_SUCCESS) {
    SetProblem(fmt::format("{} failed with {}, and its leases are lost. Restart the daemon to use "
                           "it again; host leases are not affected.",
                           uuid_, driver_.Describe(health)),
               /*lost=*/true);
  }
  return status;
}

CUresult Gpu::RetainContext(CUcontext& context) {
  const std::scoped_lock lock(context_mutex_);
  if (context_ == nullptr) {
    if (const CUresult status = driver_.primary_ctx_retain(&context, device_);
        status != CUDA_SUCCESS) {
      return status;
    }
    context_ = context;
  }
  context = context_;
  return CUDA_SUCCESS;
}

Failure Gpu::CannotAllocate(uint64_t byte_size, CUresult status) {
  const std::string size = FormatBytes(byte_size);
  if (!Verify()) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", Problem());
  }
  if (status != CUDA_ERROR_OUT_OF_MEMORY) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "cannot lease {} on {}: {}. Check with nvidia-smi that the GPU is healthy, and "
                "that its compute mode lets several processes use it. {}",
                size, uuid_, driver_.Describe(status), AdviseOnMps());
  }
  size_t free = 0;
  size_t total = 0;
  const bool known = Run([&] { return driver_.mem_get_info(&free, &total); }) == CUDA_SUCCESS;
  const std::string room = known
                               ? fmt::format("{} of {} free", FormatBytes(free), FormatBytes(total))
                               : "no room for the daemon's CUDA context";
  return Fail(
      v1::REASON_OUT_OF_MEMORY,
      "cannot lease {}: {} has {}. Release leases, or see in nvidia-smi who holds the rest.", size,
      uuid_, room);
}

void Gpu::SetProblem(std::string problem, bool lost) {
  const std::scoped_lock lock(health_mutex_);
  if (lost_) {
    return;  // The first sticky error is the cause of the rest.
  }
  Log(Severity::kError, "{}", problem);
  problem_ = std::move(problem);
  lost_ = lost;
}

}  // namespace tensorlease::daemon
