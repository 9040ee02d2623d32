#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <thread>

#include "base/random.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "cli/status_verdict.h"
#include "memory/cuda/cuda_memory.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using Status = v1::GetStatusResponse;

constexpr uint64_t kTrialBytes = 4096;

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

// Each side reads what the other wrote. `write` and `read` reach the start of the lease from here.
Result<> Exchange(Connection& connection, uint64_t lease_id, auto write, auto read,
                  const std::string& if_different) {
  const std::string ours = fmt::format("{:016x}", RandomNumber());
  const std::string theirs = fmt::format("{:016x}", RandomNumber());
  RETURN_IF_ERROR(write(ours));
  v1::ReadRequest request;
  request.mutable_slice()->set_lease_id(lease_id);
  request.mutable_slice()->set_byte_size(ours.size());
  const auto seen_there = connection.Call(&Api::Read, request);
  RETURN_IF_ERROR(seen_there);
  RETURN_IF_ERROR(connection.Write(lease_id, theirs));
  std::string seen_here(theirs.size(), '\0');
  RETURN_IF_ERROR(read(seen_here));
  if (seen_there->data() != ours || seen_here != theirs) {
    return Fail(v1::REASON_MEMORY_UNAVAILABLE, "{}", if_different);
  }
  return {};
}

Result<> ExchangeOnHost(Connection& connection, const v1::LeaseInfo& lease) {
  const Fd file(open(lease.path().c_str(), O_RDWR | O_CLOEXEC));
  void* address =
      file ? mmap(nullptr, kTrialBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.Get(), 0)
           : MAP_FAILED;
  if (address == MAP_FAILED) {
    return CannotMap(lease.path(), errno);
  }
  const std::shared_ptr<char> mapping(static_cast<char*>(address),
                                      [](char* start) { munmap(start, kTrialBytes); });
  const auto write = [&](const std::string& bytes) {
    bytes.copy(mapping.get(), bytes.size());
    return Result<>();
  };
  const auto read = [&](std::string& bytes) {
    bytes.assign(mapping.get(), bytes.size());
    return Result<>();
  };
  return Exchange(connection, lease.id(), write, read,
                  lease.path() +
                      " is another file here than in the daemon. Share /dev/shm itself, not a copy "
                      "or an overlay");
}

Result<> ExchangeOnGpu(Connection& connection, const v1::LeaseInfo& lease) {
  const Result<std::unique_ptr<Backing>> opened = OpenCudaLease(lease);
  RETURN_IF_ERROR(opened);
  const auto write = [&](const std::string& bytes) { return (*opened)->Write(0, bytes); };
  const auto read = [&](std::string& bytes) { return (*opened)->Read(0, bytes); };
  return Exchange(connection, lease.id(), write, read,
                  "the handle opens other memory than the daemon's. " + lease.cuda_ipc_advice());
}

// Ending the session would free the lease too, but the daemon would report that as a leak.
void CheckRelease(Checklist& list, Connection& connection, uint64_t lease_id) {
  v1::ReleaseRequest request;
  request.set_lease_id(lease_id);
  list.Require("release", connection.Call(&Api::Release, request));
}

void CheckRegistration(Checklist& list, Connection& connection, uint64_t lease_id) {
  const Result<Status> status = connection.GetStatus(Detail::kFull);
  if (!list.Require("registration", status)) {
    return;
  }
  const auto found = std::ranges::find(status->leases(), lease_id, &v1::LeaseStatus::id);
  const std::string state = found == status->leases().end() ? "" : found->registration();
  if (state == "ready") {
    list.Pass("registration", "Triton has the lease");
  } else if (state == "copied" || !status->upstream().copying_reason().empty()) {
    list.Note("registration", "none: the daemon copies the lease's tensors");
  } else {
    list.Fault("registration",
               "Triton has not taken the lease. It is restarting, stopped or overloaded");
  }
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
  const bool mapped = list.Require("mapping", ExchangeOnHost(connection, *lease));
  if (mapped) {
    list.Pass("mapping", "this process and the daemon read what the other wrote");
  }
  if (upstream.ready()) {
    CheckRegistration(list, connection, lease->id());
  }
  CheckRelease(list, connection, lease->id());
  return mapped;
}

void CheckGpuNumber(Checklist& list, Connection& connection, const std::string& device) {
  const auto status = connection.GetStatus(Detail::kBrief);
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

void CheckGpuLease(Checklist& list, Connection& connection) {
  const auto lease = connection.Lease(kTrialBytes, v1::MEMORY_KIND_CUDA, kCallTimeout);
  if (!list.Require("gpu", lease)) {
    return;
  }
  list.Pass("gpu", fmt::format("leased {} on {}", FormatBytes(kTrialBytes), lease->device()));
  if (list.Require("gpu-handle", ExchangeOnGpu(connection, *lease))) {
    list.Pass("gpu-handle", "this process and the daemon read what the other wrote");
  }
  CheckGpuNumber(list, connection, lease->device());
  CheckRelease(list, connection, lease->id());
}

void CheckLane(Checklist& list, const std::string& socket) {
  const std::string path = socket + ".lane";
  const Result<Fd> lane = Dial(path);
  if (lane) {
    list.Pass("lane", "connected to " + path);
  } else if (lane.error().retryable()) {
    list.Fault("lane", fmt::format("cannot connect to {}, which the Python and C++ clients use. "
                                   "Into a container, mount the socket's whole folder",
                                   path));
  } else {
    list.Fault("lane", lane.error().message());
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
  if (host == status.memory().end()) {
    return 0;
  }
  const uint64_t used = host->leased_bytes() + host->draining_bytes();
  return host->limit_bytes() - std::min(used, host->limit_bytes());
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
  CheckUpstream(list, upstream);
  CheckRegionList(list, upstream, config.upstream.tls);

  if (!list.Require("session", connection.OpenSession("tensorlease doctor"))) {
    return;
  }
  if (CheckHostLease(list, connection, upstream) && status->warnings().empty()) {
    CheckFreeShm(list, UnusedHostBytes(*status));
  }
  if (gpu) {
    CheckGpuLease(list, connection);
  } else {
    MentionGpu(list, status->cuda_unavailable());
  }
}

}  // namespace tensorlease::daemon
