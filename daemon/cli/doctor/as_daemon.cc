#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <functional>

#include "api/transport/listener.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "config/values.h"
#include "memory/canary.h"
#include "memory/cuda/cuda_memory.h"
#include "memory/host_memory.h"
#include "service/earlier_runs.h"
#include "service/metrics.h"
#include "service/shutdown.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Do not create the folder, since it might get the wrong owner for the daemon.
void CheckSocketFolder(Checklist& list, const std::string& socket) {
  std::error_code error;
  const fs::path wanted = fs::absolute(socket).parent_path();
  fs::path folder = wanted;
  while (!fs::exists(folder, error) && folder.has_relative_path()) {
    folder = folder.parent_path();
  }
  const fs::file_status occupant = fs::symlink_status(socket, error);
  if (fs::exists(occupant) && !fs::is_socket(occupant)) {
    list.Fault("folder", fmt::format("{} exists, and is not a socket. Remove it", socket));
  } else if (!fs::is_directory(folder, error)) {
    list.Fault("folder",
               fmt::format("{} is not a folder. Choose another --socket", folder.string()));
  } else if (access(folder.c_str(), W_OK | X_OK) == 0) {
    list.Pass("folder", "a socket can be made in " + wanted.string());
  } else if (folder != wanted && wanted == fs::path(kDefaultSocket).parent_path()) {
    list.Note("folder", wanted.string() + " is not there yet: systemd or root must make it");
  } else {
    const std::string cause = ErrnoText(errno);
    list.Fault("folder", fmt::format("user {} cannot make a socket in {}: {}. Change the folder's "
                                     "owner, or choose another --socket",
                                     Quoted(UserName(geteuid())), folder.string(), cause));
  }
}

std::optional<uid_t> OwnerOfFile(const std::string& path) {
  struct stat file = {};
  return stat(path.c_str(), &file) == 0 ? std::optional(file.st_uid) : std::nullopt;
}

// Tries what only one daemon can have: the two locks, and the port for metrics.
void CheckClaims(Checklist& list, const Config& config) {
  // A socket that accepts may be systemd's, so only the lock tells whether a daemon is there.
  if (const std::optional<uid_t> locker = OwnerOfFile(config.socket + ".lock")) {
    const Result<LockFile> lock = ClaimSocket(config.socket);
    if (!lock && locker == OwnerOfFile(config.socket) && Dial(config.socket)) {
      list.Note("instance", "locks and ports are not tried: " + lock.error().message());
      return;
    }
    list.Require("instance", lock);
  }
  if (CheckShmIsWritable()) {
    list.Require("instance", ClaimPrefix(RegionPrefix(config.instance, config.socket)));
  }
  if (const std::string& address = config.metrics.address; !address.empty()) {
    list.Require("metrics", OpenMetricsPort(address), address + " is free");
  }
}

void CheckLimits(Checklist& list, const Config& config) {
  const uint64_t limit = config.limits.total.memory.value_or(DefaultHostLimit());
  const std::vector<std::string> warnings = HostMemoryWarnings(limit);
  for (const std::string& warning : warnings) {
    list.Fault("settings", warning);
  }
  if (warnings.empty()) {
    list.Pass("settings", fmt::format("{} may be leased, which fits {} and this process's cgroup",
                                      FormatBytes(limit), kShmDirectory));
    CheckFreeShm(list, limit);
  }
}

// Runs the daemon's own Triton client until it knows whether Triton is usable.
Result<v1::UpstreamStatus> TryTriton(const UpstreamConfig& config, Canary& canary) {
  Loop loop;
  Triton triton(loop, config, std::identity(), canary, [] {});
  const auto upstream = [&] {
    v1::GetStatusResponse status;
    triton.Report(status);
    return status.upstream();
  };
  bool interrupted = false;
  const auto on_interrupt = loop.WatchSignal(SIGINT, [&] { interrupted = true; });
  const auto on_terminate = loop.WatchSignal(SIGTERM, [&] { interrupted = true; });
  RunUntil(loop, [&] { return interrupted || IsSettled(upstream()); }, kCallTimeout);
  v1::UpstreamStatus verdict = upstream();

  bool retired = false;
  triton.Retire([&] { retired = true; });
  RunUntil(loop, [&] { return retired; }, 2s);
  triton.Close();
  RunUntil(loop, [&] { return retired && triton.Idle() && loop.Idle(); }, 60s);
  if (interrupted) {
    return Fail(v1::REASON_CANCELLED, "interrupted before Triton had answered");
  }
  return verdict;
}

void CheckMemoryAndTriton(Checklist& list, const Config& config) {
  const std::string prefix = RegionPrefix(fmt::format("doctor-{:016x}", RandomNumber()), "");
  const std::unique_ptr<Memory> memory = MakeHostMemory(config.upstream.user);
  Canary page(*memory, prefix + "0.");
  if (!list.Require("memory", page.Address())) {
    return;
  }
  list.Pass("memory", fmt::format("a region can be made in {}", kShmDirectory));
  CheckLimits(list, config);
  const Result<v1::UpstreamStatus> upstream = TryTriton(config.upstream, page);
  if (list.Require("triton", upstream)) {
    CheckUpstream(list, *upstream, config.upstream.tls);
  }
}

void CheckGpu(Checklist& list, const Config& config, bool gpu) {
  const std::unique_ptr<Memory> memory = MakeCudaMemory(config.cuda);
  if (!gpu) {
    MentionGpu(list, memory->Problem());
  } else if (const Result<Pool> pool = memory->Locate(""); list.Require("gpu", pool)) {
    list.Pass("gpu", "the driver finds " + pool->name);
  }
}

}  // namespace

void CheckAsDaemon(Checklist& list, const Config& config, bool gpu) {
  // Keep the log quiet, because the checklist reports the same problems.
  StartLogging("error");
  CheckClaims(list, config);
  CheckSocketFolder(list, config.socket);
  CheckMemoryAndTriton(list, config);
  CheckGpu(list, config, gpu);
}

}  // namespace tensorlease::daemon
