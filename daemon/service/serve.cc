#include "service/serve.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <malloc.h>
#include <sys/resource.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/log.h"
#include "base/random.h"
#include "memory/canary_file.h"
#include "memory/cuda/cuda_memory.h"
#include "memory/host_memory.h"
#include "memory/shm_claim.h"
#include "service/earlier_runs.h"
#include "service/service.h"
#include "state/state_file.h"

namespace tensorlease::daemon {
namespace {

// gRPC logs a failed handshake ten times a second, so demote it. The monitor explains it once.
void LogForGrpc(gpr_log_func_args* entry) {
  const std::string_view file = entry->file;
  const bool is_routine =
      entry->severity != GPR_LOG_SEVERITY_ERROR || file.ends_with("ssl_transport_security.cc");
  Log(is_routine ? Severity::kDebug : Severity::kError, "gRPC: {}", entry->message);
}

void PrepareProcess(const Config& config) {
  StartLogging(config.log_level, config.log_format);
  // A client gets an error for a malformed message, so there is no need to log it.
  google::protobuf::SetLogHandler(nullptr);
  gpr_set_log_function(LogForGrpc);
  std::signal(SIGPIPE, SIG_IGN);
  // Use one heap. Replies pass through several threads, and each thread's heap would keep its peak.
  mallopt(M_ARENA_MAX, 1);

  // Each lease, connection and session takes a descriptor.
  rlimit open_files = {};
  if (getrlimit(RLIMIT_NOFILE, &open_files) == 0) {
    open_files.rlim_cur = open_files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &open_files);
  }
}

// Turns signals into events of the loop, so that none skips the cleanup.
class Signals {
 public:
  explicit Signals(Loop& loop) {
    for (const int signal : {SIGTERM, SIGINT, SIGUSR2}) {
      watches_.push_back(loop.WatchSignal(signal, [this, &loop, signal] {
        last_ = signal;
        loop.Stop();
      }));
    }
    watches_.push_back(loop.WatchSignal(SIGHUP, [this] {
      if (on_hang_up_) {
        on_hang_up_();
      }
    }));
  }

  void OnHangUp(Task task) { on_hang_up_ = std::move(task); }

  bool AskForHandOver(const Config& config) const {
    return last_ == SIGUSR2 || (last_ == SIGTERM && config.on_sigterm == OnSigterm::kHandOver);
  }

 private:
  std::vector<std::unique_ptr<Subscription>> watches_;
  Task on_hang_up_;
  int last_ = 0;
};

struct Locks {
  LockFile& socket;
  LockFile& prefix;
};

// Puts back the locks, the state and the socket's folder when they are deleted, as a logout may do,
// and saves the state once a disk that was full has room. It looks every second.
class FileKeeper {
 public:
  FileKeeper(Scheduler& scheduler, const std::string& socket, Locks locks, StateFile& state)
      : scheduler_(scheduler), locks_(locks), state_(state) {
    std::error_code error;
    folder_ = std::filesystem::absolute(socket, error).parent_path();
    folder_mode_ = std::filesystem::status(folder_, error).permissions();
    Restore();
  }

  void Restore() {
    std::error_code error;
    if (std::filesystem::create_directories(folder_, error)) {
      std::filesystem::permissions(folder_, folder_mode_, error);
    }
    const Result<> has_prefix = locks_.prefix.Restore();
    // Restore the state only if we hold the socket's lock, since otherwise it is another daemon's.
    const Result<> has_socket = locks_.socket.Restore().map([this] { state_.Restore(); });
    const Result<>& restored = has_socket ? has_prefix : has_socket;
    if (!std::exchange(failing_, !restored) && !restored) {
      Log(Severity::kWarning, "a lock was deleted, and cannot be taken again: {}",
          restored.error().message());
    }
    next_ = scheduler_.After(std::chrono::seconds(1), [this] { Restore(); });
  }

 private:
  Scheduler& scheduler_;
  std::filesystem::path folder_;
  std::filesystem::perms folder_mode_ = {};
  Locks locks_;
  StateFile& state_;
  bool failing_ = false;
  Timer next_;
};

Result<ListeningSocket> TakeOrBind(const std::string& path, ActivatedSockets& activated,
                                   const Config& config) {
  if (activated.contains(path)) {
    return ListeningSocket(path, std::move(activated.at(path)));
  }
  return ListeningSocket::Bind(path, config.socket_group);
}

Result<> ServeAlone(Loop& loop, Signals& signals, LiveConfig& live_config,
                    ActivatedSockets activated, const std::string& prefix, Locks locks) {
  const Config& config = live_config.Get();
  // Take the sockets before the saved state, since systemd may hold them for another daemon that is
  // restarting. Bind the lane first, so that a client that sees the main socket can use either.
  Result<ListeningSocket> lane = TakeOrBind(LanePath(config), activated, config);
  RETURN_IF_ERROR(lane);
  Result<ListeningSocket> main = TakeOrBind(config.socket, activated, config);
  RETURN_IF_ERROR(main);

  // A late request finds its region by name, so no run may use the names of another.
  const std::string run_prefix = fmt::format("{}{:016x}.", prefix, RandomNumber());
  const std::string state_path = config.socket + ".state";
  const SavedItems left = StateFile::Load(state_path);
  EarlierRuns earlier_runs(run_prefix, locks.prefix);
  const SavedItems saved = earlier_runs.TakeOver(left);

  HostMemory host_memory(config.upstream.user);
  const std::unique_ptr<Memory> cuda_memory = MakeCudaMemory(config.cuda);
  CanaryFile canary(host_memory, run_prefix);
  // Any user can fill /dev/shm. The daemon then starts, and says so until there is room.
  if (const auto made = canary.Address();
      !made && made.error().reason() != v1::REASON_OUT_OF_MEMORY) {
    return Forward(made);
  }

  StateFile state(state_path, saved);
  FileKeeper keeper(loop, config.socket, locks, state);
  const auto select_own = [&](RegionList listed) {
    return earlier_runs.SelectOwn(std::move(listed), state);
  };
  Service service({.loop = loop,
                   .config = live_config,
                   .host_memory = host_memory,
                   .cuda_memory = *cuda_memory,
                   .journal = state,
                   .prefix = prefix,
                   .run_prefix = run_prefix,
                   .select_own_regions = select_own,
                   .canary = canary});
  // Listen before adopting, so that a daemon that cannot listen leaves the saved leases untouched.
  Result<> listening = service.Listen(std::move(*main), std::move(*lane));
  if (listening) {
    service.Adopt(saved);
    Log(Severity::kInfo, "tensorlease {} serves {}", TENSORLEASE_VERSION, config.socket);
    signals.OnHangUp([&service] { service.Reload(); });
    service.AnnounceReady();
    loop.Run();
    signals.OnHangUp(nullptr);
    Log(Severity::kInfo, "{}", signals.AskForHandOver(config) ? "handing over" : "stopping");
  }
  if (signals.AskForHandOver(config)) {
    service.PrepareHandOver();
    keeper.Restore();
    canary.Remove();
    std::quick_exit(EXIT_SUCCESS);
  }
  service.Stop();
  if ((listening || left.empty()) && !service.KeepsRegistrations()) {
    state.Remove();
  }
  return listening;
}

}  // namespace

Result<> Serve(const Config& config, ConfigSource reload) {
  PrepareProcess(config);
  auto activated = TakeActivatedSockets(std::array{config.socket, LanePath(config)});
  RETURN_IF_ERROR(activated);
  Loop loop(config.busy_poll);
  Signals signals(loop);

  Result<LockFile> socket_lock = ClaimSocket(config.socket);
  RETURN_IF_ERROR(socket_lock);
  const std::string prefix = RegionPrefix(config.instance, config.socket);
  Result<LockFile> prefix_lock = ClaimPrefix(prefix);
  RETURN_IF_ERROR(prefix_lock);

  LiveConfig live_config(loop, config, std::move(reload));
  return ServeAlone(loop, signals, live_config, std::move(*activated), prefix,
                    {.socket = *socket_lock, .prefix = *prefix_lock});
}

}  // namespace tensorlease::daemon
