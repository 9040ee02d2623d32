#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/random.h"
#include "base/text.h"
#include "cli/dial.h"
#include "cli/doctor/checks.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using Status = v1::GetStatusResponse;

constexpr uint64_t kTrialBytes = 4096;

// A daemon that has just started needs a moment to try Triton.
Result<Status> AwaitSettledStatus(Connection& connection) {
  const auto deadline = std::chrono::steady_clock::now() + kCallTimeout;
  while (true) {
    Result<Status> status = connection.GetStatus(Detail::kBrief, kCallTimeout);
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

// One session, which takes a lease through each step.
class Trial {
 public:
  Trial(Checklist& list, Connection& connection, std::string session, v1::UpstreamStatus upstream)
      : list_(list),
        connection_(connection),
        session_(std::move(session)),
        upstream_(std::move(upstream)) {}

  // Returns whether this process shares /dev/shm with the daemon.
  bool TryHostMemory() {
    const Result<v1::LeaseInfo> lease = Lease(v1::MEMORY_KIND_HOST);
    if (!lease && upstream_.refusing() && lease.error().message().ends_with(upstream_.problem())) {
      list_.Note("lease", "refused, for the same cause");
      return false;
    }
    if (!list_.Require("lease", lease)) {
      return false;
    }
    list_.Pass("lease", fmt::format("{} in {}", FormatBytes(lease->byte_size()), lease->path()));
    const bool mapped = list_.Require("mapping", RoundTrip(*lease));
    if (mapped) {
      list_.Pass("mapping", "this process and the daemon read what the other wrote");
    }
    if (upstream_.ready()) {
      CheckRegistration(*lease);
    }
    // The session's end would free it too, but would be reported as a leak.
    list_.Require("release", Release(*lease));
    return mapped;
  }

  void TryGpuMemory() {
    const Result<v1::LeaseInfo> lease = Lease(v1::MEMORY_KIND_CUDA);
    if (list_.Require("gpu", lease)) {
      list_.Pass("gpu",
                 fmt::format("leased {} on {}", FormatBytes(lease->byte_size()), lease->device()));
      list_.Require("release", Release(*lease));
    }
  }

 private:
  Result<v1::LeaseInfo> Lease(v1::MemoryKind kind) {
    v1::LeaseRequest request;
    request.set_session(session_);
    request.set_byte_size(kTrialBytes);
    request.mutable_placement()->set_memory(kind);
    request.set_timeout_us(kCallTimeout.count());
    return connection_.Lease(request).map([](const auto& leased) { return leased.leases().at(0); });
  }

  Result<v1::ReleaseResponse> Release(const v1::LeaseInfo& lease) {
    v1::ReleaseRequest request;
    request.set_session(session_);
    request.set_lease_id(lease.id());
    return connection_.Release(request);
  }

  Result<> RoundTrip(const v1::LeaseInfo& lease) {
    const Fd file(open(lease.path().c_str(), O_RDWR | O_CLOEXEC));
    void* mapping =
        file ? mmap(nullptr, kTrialBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.Get(), 0)
             : MAP_FAILED;
    if (mapping == MAP_FAILED) {
      return CannotMap(lease.path(), errno);
    }
    Result<> exchanged = Exchange(lease, static_cast<char*>(mapping));
    munmap(mapping, kTrialBytes);
    return exchanged;
  }

  Result<> Exchange(const v1::LeaseInfo& lease, char* mapping) {
    const std::string ours = fmt::format("{:016x}", RandomNumber());
    std::ranges::copy(ours, mapping);
    v1::ReadRequest read;
    read.set_session(session_);
    read.mutable_slice()->set_lease_id(lease.id());
    read.mutable_slice()->set_byte_size(ours.size());
    const auto seen = connection_.Read(read);
    RETURN_IF_ERROR(seen);

    v1::WriteRequest write;
    write.set_session(session_);
    write.set_lease_id(lease.id());
    write.set_data(fmt::format("{:016x}", RandomNumber()));
    RETURN_IF_ERROR(connection_.Write(write));
    if (seen->data() != ours || std::string_view(mapping, ours.size()) != write.data()) {
      return Fail(v1::REASON_MEMORY_UNAVAILABLE,
                  "{} is another file here than in the daemon. Share /dev/shm itself, not a copy "
                  "or an overlay",
                  lease.path());
    }
    return {};
  }

  void CheckRegistration(const v1::LeaseInfo& lease) {
    const Result<Status> status = connection_.GetStatus(Detail::kFull, kCallTimeout);
    if (!list_.Require("registration", status)) {
      return;
    }
    const auto found = std::ranges::find(status->leases(), lease.id(), &v1::LeaseStatus::id);
    const std::string state = found == status->leases().end() ? "" : found->registration();
    if (state == "ready") {
      list_.Pass("registration", "Triton has the lease");
    } else if (state == "copied" || !upstream_.copying_reason().empty()) {
      list_.Note("registration", "none: the daemon copies the lease's tensors");
    } else {
      list_.Fault("registration",
                  "Triton has not taken the lease. It is restarting, stopped or overloaded");
    }
  }

  Checklist& list_;
  Connection& connection_;
  std::string session_;
  v1::UpstreamStatus upstream_;
};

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
}

// What the daemon last saw of Triton may be seconds old.
v1::UpstreamStatus Confirmed(Connection& connection, v1::UpstreamStatus upstream) {
  if (!upstream.ready()) {
    return upstream;
  }
  if (const Result<> answered = connection.AskTriton(kCallTimeout); !answered) {
    upstream.set_ready(false);
    upstream.set_problem(answered.error().message());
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

  const Result<std::string> session = connection.OpenSession("tensorlease doctor");
  if (!list.Require("session", session)) {
    return;
  }
  Trial trial(list, connection, *session, upstream);
  if (trial.TryHostMemory() && status->warnings().empty()) {
    CheckFreeShm(list, UnusedHostBytes(*status));
  }
  if (gpu) {
    trial.TryGpuMemory();
  } else {
    MentionGpu(list, status->cuda_unavailable());
  }
}

}  // namespace tensorlease::daemon
