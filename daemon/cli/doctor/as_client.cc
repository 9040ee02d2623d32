#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/random.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "cli/status_report.h"
#include "memory/cuda/cuda_memory.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using Status = v1::GetStatusResponse;

constexpr uint64_t kTrialBytes = 4096;
constexpr const char* kExchanged = "this process and the daemon read what the other wrote";

// A daemon that has just started needs a moment to try Triton.
Result<Status> AwaitSettledStatus(Connection& connection) {
  const auto deadline = std::chrono::steady_clock::now() + kCallTimeout;
  while (true) {
    Result<Status> status = connection.GetStatus(Detail::kBrief);
    if (!status || IsSettled(status->upstream()) || std::chrono::steady_clock::now() > deadline) {
      return status;
    }
    std::this_thread::sleep_for(50ms);
  }
}

Failure CannotMap(const std::string& path, int error) {
  std::string cause = ErrnoText(error);
  if (error == ENOENT) {
    cause =
        "this process does not see the daemon's /dev/shm. Share it: --ipc=container:NAME or "
        "--ipc=host in Docker, one memory-backed emptyDir at /dev/shm in a pod";
  } else if (error == EROFS) {
    cause = "this process has /dev/shm read-only. Mount it writable";
  } else if (error == EACCES) {
    cause += ". Check the mode of /dev/shm, and that no security module forbids it";
  }
  return Fail(v1::REASON_MEMORY_UNAVAILABLE, "cannot map {}: {}", path, cause);
}

// Each of these swaps `bytes` with those at the start of the lease, as this process sees it.

Result<> SwapOnHost(const v1::LeaseInfo& lease, std::string& bytes) {
  const Fd file(open(lease.path().c_str(), O_RDWR | O_CLOEXEC));
  void* address =
      file ? mmap(nullptr, kTrialBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.Get(), 0)
           : MAP_FAILED;
  if (address == MAP_FAILED) {
    return CannotMap(lease.path(), errno);
  }
  std::swap_ranges(bytes.begin(), bytes.end(), static_cast<char*>(address));
  munmap(address, kTrialBytes);
  return {};
}

Result<> SwapOnGpu(const v1::LeaseInfo& lease, std::string& bytes) {
  ASSIGN_OR_RETURN(memory, OpenCudaLease(lease));
  const std::string given = bytes;
  RETURN_IF_ERROR(memory->Read(0, bytes));
  return memory->Write(0, given);
}

// Each side reads what the other wrote.
Result<> Exchange(Connection& connection, const v1::LeaseInfo& lease, auto swap,
                  const std::string& if_different) {
  const std::string ours = fmt::format("{:016x}", RandomNumber());
  const std::string theirs = fmt::format("{:016x}", RandomNumber());
  RETURN_IF_ERROR(connection.Write(lease.id(), theirs));
  std::string seen_here = ours;
  RETURN_IF_ERROR(swap(lease, seen_here));
  v1::ReadRequest request;
  request.mutable_slice()->set_lease_id(lease.id());
  request.mutable_slice()->set_byte_size(ours.size());
  ASSIGN_OR_RETURN(seen_there, connection.Call(&Api::Read, request));
  if (seen_there.data() != ours || seen_here != theirs) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", if_different);
  }
  return {};
}

// Ending the session would free the lease too, but the daemon would report that as a leak.
void CheckRelease(Checklist& list, Connection& connection, uint64_t lease_id) {
  v1::ReleaseRequest request;
  request.set_lease_id(lease_id);
  list.Require("release", connection.Call(&Api::Release, request));
}

Result<> CheckRegistration(Checklist& list, Connection& connection, uint64_t lease_id) {
  ASSIGN_OR_RETURN(status, connection.GetStatus(Detail::kFull));
  const auto found = std::ranges::find(status.leases(), lease_id, &v1::LeaseStatus::id);
  const std::string state = found == status.leases().end() ? "" : found->registration();
  if (state == "ready") {
    list.Pass("registration", "Triton has the lease");
  } else if (state == "copied" || !status.upstream().copying_reason().empty()) {
    list.Note("registration", "none: the daemon copies the lease's tensors");
  } else {
    list.Fault("registration",
               "Triton has not taken the lease. It is restarting, stopped or overloaded");
  }
  return {};
}

// Returns whether this process shares /dev/shm with the daemon.
bool CheckHostLease(Checklist& list, Connection& connection, const v1::UpstreamStatus& upstream) {
  const auto lease = connection.Lease(kTrialBytes, v1::MEMORY_KIND_HOST, kCallTimeout);
  if (!lease && upstream.refusing() && lease.error().message().ends_with(upstream.problem())) {
    list.Note("lease", "refused, for the same cause");
    return false;
  }
  if (!list.Require("lease", lease)) {
    return false;
  }
  list.Pass("lease", fmt::format("{} in {}", FormatBytes(lease->byte_size()), lease->path()));
  const std::string if_different =
      lease->path() +
      " is another file here than in the daemon. Share /dev/shm itself, not a copy or an overlay";
  const bool mapped =
      list.Require("mapping", Exchange(connection, *lease, SwapOnHost, if_different), kExchanged);
  if (upstream.ready()) {
    list.Require("registration", CheckRegistration(list, connection, lease->id()));
  }
  CheckRelease(list, connection, lease->id());
  return mapped;
}

Result<> CheckGpuNumber(Checklist& list, Connection& connection, const std::string& device) {
  ASSIGN_OR_RETURN(status, connection.GetStatus(Detail::kBrief));
  const auto found = std::ranges::find(status.upstream().gpus(), device, &v1::UpstreamGpu::device);
  if (found == status.upstream().gpus().end()) {
    list.Note("gpu-number", "not known: Triton has not been given the lease");
  } else if (found->doubt().empty()) {
    list.Pass("gpu-number", fmt::format("{} in Triton", found->ordinal()));
  } else {
    list.Note("gpu-number", found->doubt());
  }
  return {};
}

Result<> CheckGpuLease(Checklist& list, Connection& connection) {
  ASSIGN_OR_RETURN(lease, connection.Lease(kTrialBytes, v1::MEMORY_KIND_CUDA, kCallTimeout));
  list.Pass("gpu", fmt::format("leased {} on {}", FormatBytes(kTrialBytes), lease.device()));
  const std::string if_different =
      "the handle opens other memory than the daemon's. " + lease.cuda_ipc_advice();
  list.Require("gpu-handle", Exchange(connection, lease, SwapOnGpu, if_different), kExchanged);
  list.Require("gpu-number", CheckGpuNumber(list, connection, lease.device()));
  CheckRelease(list, connection, lease.id());
  return {};
}

void CheckLane(Checklist& list, const std::string& socket) {
  const std::string path = socket + ".lane";
  const Result<Fd> lane = Dial(path);
  if (!lane && lane.error().retryable()) {
    list.Fault("lane", fmt::format("cannot connect to {}, which the Python and C++ clients use. "
                                   "Into a container, mount the socket's whole folder",
                                   path));
  } else {
    list.Require("lane", lane, "connected to " + path);
  }
}

void CheckDaemon(Checklist& list, const Status& status) {
  if (status.version() != TENSORLEASE_VERSION) {
    list.Note("daemon",
              fmt::format("it is {}, but this program is {}. After an upgrade, restart it",
                          status.version(), TENSORLEASE_VERSION));
  }
  for (const std::string& warning : status.warnings()) {
    list.Fault("settings", warning);
  }
  for (const std::string& problem : FindRequestProblems(status)) {
    list.Fault("requests", problem);
  }
}

// What the daemon last saw of Triton may be seconds old.
v1::UpstreamStatus Confirmed(Connection& connection, v1::UpstreamStatus upstream) {
  if (!upstream.ready()) {
    return upstream;
  }
  const Result<> ready = connection.AskTriton(kCallTimeout);
  if (ready || ready.error().reason() == v1::REASON_MODEL_UNAVAILABLE) {
    upstream.set_readiness_problem(ready ? "" : ready.error().message());
  } else {
    upstream.set_ready(false);
    upstream.set_problem(ready.error().message());
  }
  return upstream;
}

uint64_t UnusedHostBytes(const Status& status) {
  const auto host = std::ranges::find(status.memory(), "host", &v1::MemoryStatus::name);
  const bool has_room = host != status.memory().end() && BytesInUse(*host) < host->limit_bytes();
  return has_room ? host->limit_bytes() - BytesInUse(*host) : 0;
}

}  // namespace

void CheckAsClient(Checklist& list, Connection& connection, const Config& config, bool gpu) {
  CheckLane(list, config.socket);
  const Result<Status> status = AwaitSettledStatus(connection);
  if (!list.Require("daemon", status)) {
    return;
  }
  CheckDaemon(list, *status);
  const v1::UpstreamStatus upstream = Confirmed(connection, status->upstream());
  CheckUpstream(list, upstream, config.upstream.tls);

  if (!list.Require("session", connection.OpenSession("tensorlease doctor"))) {
    return;
  }
  if (CheckHostLease(list, connection, upstream) && status->warnings().empty()) {
    CheckFreeShm(list, UnusedHostBytes(*status));
  }
  if (gpu) {
    list.Require("gpu", CheckGpuLease(list, connection));
  } else {
    MentionGpu(list, status->cuda_unavailable());
  }
}

}  // namespace tensorlease::daemon
