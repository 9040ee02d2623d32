#include <algorithm>
#include <memory>

#include "base/random.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "memory/cuda/cuda_memory.h"

namespace tensorlease::daemon {
namespace {

// Each side reads what the other wrote.
Result<> ExchangeOnGpu(Connection& connection, const v1::LeaseInfo& lease) {
  const Result<std::unique_ptr<Backing>> opened = OpenCudaLease(lease);
  RETURN_IF_ERROR(opened);
  const std::string ours = fmt::format("{:016x}", RandomNumber());
  const std::string theirs = fmt::format("{:016x}", RandomNumber());
  RETURN_IF_ERROR((*opened)->Write(0, ours));
  v1::Slice slice;
  slice.set_lease_id(lease.id());
  slice.set_byte_size(ours.size());
  const Result<std::string> seen_there = connection.Read(slice);
  RETURN_IF_ERROR(seen_there);
  RETURN_IF_ERROR(connection.Write(lease.id(), theirs));
  std::string seen_here(theirs.size(), '\0');
  RETURN_IF_ERROR((*opened)->Read(0, seen_here));
  if (*seen_there != ours || seen_here != theirs) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                "the handle opens other memory than the daemon's. {}", lease.cuda_ipc_advice());
  }
  return {};
}

void CheckGpuNumber(Checklist& list, Connection& connection, const std::string& device) {
  const auto status = connection.GetStatus(Detail::kBrief, kCallTimeout);
  if (!list.Require("gpu-number", status)) {
    return;
  }
  const auto& gpus = status->upstream().gpus();
  const auto found = std::ranges::find(gpus, device, &v1::UpstreamGpu::device);
  if (found == gpus.end()) {
    list.Note("gpu-number", "not known: Triton has not been given the lease");
  } else if (found->doubt().empty()) {
    list.Pass("gpu-number", fmt::format("{} in Triton", found->ordinal()));
  } else {
    list.Note("gpu-number", found->doubt());
  }
}

}  // namespace

void CheckGpuLease(Checklist& list, Connection& connection) {
  constexpr uint64_t kBytes = 4096;
  const auto lease = connection.Lease(kBytes, v1::MEMORY_KIND_CUDA, kCallTimeout);
  if (!list.Require("gpu", lease)) {
    return;
  }
  list.Pass("gpu", fmt::format("leased {} on {}", FormatBytes(kBytes), lease->device()));
  if (list.Require("gpu-handle", ExchangeOnGpu(connection, *lease))) {
    list.Pass("gpu-handle", "this process and the daemon read what the other wrote");
  }
  CheckGpuNumber(list, connection, lease->device());
  list.Require("release", connection.Release(lease->id()));
}

}  // namespace tensorlease::daemon
