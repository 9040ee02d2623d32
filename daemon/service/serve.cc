#include "service/serve.h"

#include <google/protobuf/stubs/logging.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "base/log.h"
#include "base/random.h"
#include "memory/cuda/cuda_memory.h"
#include "memory/host_memory.h"
#include "memory/shm_claim.h"
#include "service/service.h"

namespace tensorlease::daemon {
namespace {

void PrepareProcess(const Config& config) {
  StartLogging(config.log_level);
  // A client's malformed message is answered, and is no matter for the log.
  google::protobuf::SetLogHandler(nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  // Each lease, connection and session takes a descriptor.
  rlimit open_files = {};
  if (getrlimit(RLIMIT_NOFILE, &open_files) == 0) {
    open_files.rlim_cur = open_files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &open_files);
  }
}

Result<std::unique_ptr<Backing>> AllocateCanary(HostMemory& memory, const std::string& name) {
  return memory.Locate("").and_then([&](const Pool& pool) {
    return memory.Allocate(
        {.pool = pool, .name = name, .byte_size = pool.granularity, .uid = geteuid()});
  });
}

}  // namespace

Result<> Serve(const Config& config) {
  PrepareProcess(config);
  Loop loop;
  // From here on a signal waits for the loop, so that it cannot skip the cleaning up.
  const auto on_term = loop.WatchSignal(SIGTERM, [&loop] { loop.Stop(); });
  const auto on_interrupt = loop.WatchSignal(SIGINT, [&loop] { loop.Stop(); });

  const Result<LockFile> socket_lock = ClaimSocket(config.socket);
  RETURN_IF_ERROR(socket_lock);
  const std::string prefix = RegionPrefix(config.instance, config.socket);
  const Result<LockFile> prefix_lock = ClaimPrefix(prefix);
  RETURN_IF_ERROR(prefix_lock);

  // A late request finds its region by name, so no run may use the names of another.
  const std::string run_prefix = fmt::format("{}{:016x}.", prefix, RandomNumber());
  const std::string canary_name = run_prefix + "canary";
  HostMemory host_memory(config.upstream.user);
  const std::unique_ptr<Memory> cuda_memory = MakeCudaMemory(config.cuda);
  const Result<std::unique_ptr<Backing>> canary = AllocateCanary(host_memory, canary_name);
  RETURN_IF_ERROR(canary);

  Service service({.loop = loop,
                   .config = config,
                   .host_memory = host_memory,
                   .cuda_memory = *cuda_memory,
                   .prefix = prefix,
                   .run_prefix = run_prefix,
                   .canary = {.name = canary_name, .address = (*canary)->Address()}});
  Result<> listening = service.Listen();
  if (listening) {
    Log(Severity::kInfo, "tensorlease {} serves {}", TENSORLEASE_VERSION, config.socket);
    loop.Run();
    Log(Severity::kInfo, "stopping");
  }
  service.Stop();
  return listening;
}

}  // namespace tensorlease::daemon
