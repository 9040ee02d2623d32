// Starts the daemon: takes what only one daemon may have, and wires the parts together.
#include "service/serve.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <vector>

#include "api/native/handlers.h"
#include "api/transport/server.h"
#include "api/transport/session_anchor.h"
#include "api/triton/triton_api.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "memory/canary.h"
#include "memory/cuda/cuda_memory.h"
#include "memory/host_memory.h"
#include "service/earlier_runs.h"
#include "service/live_config.h"
#include "service/metrics.h"
#include "service/shutdown.h"
#include "service/systemd.h"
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

Result<ListeningSocket> TakeOrBind(const std::string& path, ActivatedSockets& activated,
                                   const Config& config) {
  if (activated.contains(path)) {
    return ListeningSocket(path, std::move(activated.at(path)));
  }
  return ListeningSocket::Bind(path, config.socket_group);
}

// Puts back the locks, the state and the socket's folder when they are deleted, as a logout may do,
// and saves the state once a disk that was full has room.
struct FileKeeper {
  void Restore() {
    if (std::filesystem::create_directories(folder, error)) {
      std::filesystem::permissions(folder, folder_mode, error);
    }
    const Result<> has_prefix = prefix_lock.Restore();
    // Restore the state only if we hold the socket's lock, since otherwise it is another daemon's.
    const Result<> has_socket = socket_lock.Restore().map([this] { state.Restore(); });
    const Result<>& restored = has_socket ? has_prefix : has_socket;
    if (!std::exchange(failing, !restored) && !restored) {
      Log(Severity::kWarning, "a lock was deleted, and cannot be taken again: {}",
          restored.error().message());
    }
  }

  const std::string& socket;
  LockFile& socket_lock;
  LockFile& prefix_lock;
  StateFile& state;
  // Errors about the folder are ignored, since the socket's lock reports them.
  std::error_code error;
  std::filesystem::path folder = std::filesystem::absolute(socket, error).parent_path();
  std::filesystem::perms folder_mode = std::filesystem::status(folder, error).permissions();
  bool failing = false;
};

struct ServiceParts {
  Loop& loop;
  LiveConfig& live_config;
  FileKeeper& files;
  const std::string& run_prefix;
  EarlierRuns& earlier_runs;
  Memory& host_memory;
  Canary& canary;
};

// The running daemon.
struct Service : ServiceParts {
  explicit Service(const ServiceParts& parts) : ServiceParts(parts) {}

  void Adopt(const SavedItems& items) {
    const std::vector<saved::Session> sessions = broker.Adopt(items);
    if (!sessions.empty()) {
      Log(Severity::kInfo, "adopting {} sessions of the last daemon", sessions.size());
    }
    for (const saved::Session& session : sessions) {
      AnchorAdoptedSession(api, session);
    }
  }

  void Start(ListeningSocket main, ListeningSocket lane, Fd metrics_port) {
    AddLeaseMethods(router);
    AddModelMethods(router);
    AddInferenceMethods(router);
    AddRelayMethod(router);
    server.Listen(std::move(main), std::move(lane));
    if (metrics_port) {
      metrics = ServeMetrics(loop, config.metrics.address, std::move(metrics_port), brief_report);
    }
    Log(Severity::kInfo, "tensorlease {} serves {}", TENSORLEASE_VERSION, config.socket);
    EverySecond();
    supervisor.Ready();
  }

  void EverySecond() {
    broker.ReviewRequests();
    files.Restore();
    supervisor.ShowStatus(brief_report);
    next_second = loop.After(std::chrono::seconds(1), [this] { EverySecond(); });
  }

  void Reload() {
    supervisor.Reloading();
    live_config.Reload([this](const std::string& outcome) {
      broker.Note(ValidUtf8(outcome));
      broker.LimitsChanged();
      live_config.CheckModelNames(triton);
      supervisor.ShowStatus(brief_report);
      supervisor.Ready();
    });
  }

  v1::GetStatusResponse Report(const Caller& caller, bool brief) const {
    v1::GetStatusResponse status;
    status.set_version(TENSORLEASE_VERSION);
    status.set_pid(getpid());
    status.set_uptime_ms(Milliseconds(loop.Now() - started));
    status.set_region_prefix(InstancePrefixOf(run_prefix));
    live_config.Report(status);
    triton.Report(status);
    status.mutable_counters()->set_copied_bytes(api.copied_bytes);
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    broker.Report(caller, status, brief, Milliseconds(std::chrono::duration_cast<Duration>(now)));
    return status;
  }

  void End(int signal) {
    const bool hands_over =
        signal == SIGUSR2 || (signal == SIGTERM && config.on_sigterm == OnSigterm::kHandOver);
    Log(Severity::kInfo, "{}", hands_over ? "handing over" : "stopping");
    // Each later step is bounded, and together they take less than this.
    constexpr Duration kAfterDraining = std::chrono::seconds(20);
    supervisor.Stopping(fmt::format("{}: requests in flight have {} to finish",
                                    hands_over ? "Handing over" : "Stopping",
                                    FormatDuration(config.shutdown_timeout)),
                        (2 * config.shutdown_timeout) + kAfterDraining);
    if (hands_over) {
      PrepareHandOver(api, server);
      files.Restore();
      canary.Remove();
      std::quick_exit(EXIT_SUCCESS);
    }
    StopServing(api, server);
    if (!broker.KeepsRegistrations()) {
      files.state.Remove();
    }
  }

  const Config& config = live_config.Get();
  const TimePoint started = loop.Now();
  const std::unique_ptr<Memory> cuda_memory = MakeCudaMemory(config.cuda);
  Triton triton{
      loop, config.upstream,
      [this](RegionList all) { return earlier_runs.SelectOwn(std::move(all), files.state); },
      canary,
      [this] {
        broker.UpstreamChanged();
        live_config.CheckModelNames(triton);
      }};
  Broker broker{{.scheduler = loop,
                 .upstream = triton,
                 .host_memory = host_memory,
                 .cuda_memory = *cuda_memory,
                 .journal = files.state,
                 .config = config,
                 .name_prefix = run_prefix,
                 .seed = RandomNumber(),
                 .new_secret = RandomNumber,
                 .open_clients_file = OpenClientsFile}};
  ApiContext api{loop, triton, broker, config, std::bind_front(&Service::Report, this)};
  Router router{api};
  Server server{router};
  const std::function<v1::GetStatusResponse()> brief_report = [this] {
    return Report({.administrator = true}, /*brief=*/true);
  };
  std::unique_ptr<Subscription> metrics;
  Supervisor supervisor{loop};
  Timer next_second;
};

}  // namespace

Result<> Serve(const Config& config, ConfigSource reload) {
  PrepareProcess(config);
  const std::string lane_path = config.socket + ".lane";
  ASSIGN_OR_RETURN(activated, TakeActivatedSockets(std::array{config.socket, lane_path}));

  // Signals become events of the loop from the start, so that none skips the cleanup.
  Loop loop(config.busy_poll);
  Function<void(int)> on_signal;
  std::vector<std::unique_ptr<Subscription>> signals;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR2, SIGHUP}) {
    signals.push_back(loop.WatchSignal(signal, [&on_signal, signal] { on_signal(signal); }));
  }

  ASSIGN_OR_RETURN(socket_lock, ClaimSocket(config.socket));
  const std::string prefix = RegionPrefix(config.instance, config.socket);
  ASSIGN_OR_RETURN(prefix_lock, ClaimPrefix(prefix));
  LiveConfig live_config(loop, config, std::move(reload));
  // Listen before touching the saved state, since systemd may hold the sockets for another daemon
  // that is restarting. The lane is first, so that a client that sees the main one can use either.
  ASSIGN_OR_RETURN(lane, TakeOrBind(lane_path, activated, config));
  ASSIGN_OR_RETURN(main, TakeOrBind(config.socket, activated, config));
  ASSIGN_OR_RETURN(metrics_port, OpenMetricsPort(config.metrics.address));

  // A late request finds its region by name, so no run may use the names of another.
  const std::string run_prefix = fmt::format("{}{:016x}.", prefix, RandomNumber());
  const std::string state_path = config.socket + ".state";
  EarlierRuns earlier_runs(run_prefix, prefix_lock);
  const SavedItems saved = earlier_runs.TakeOver(StateFile::Load(state_path));

  const std::unique_ptr<Memory> host_memory = MakeHostMemory(config.upstream.user);
  Canary canary(*host_memory, run_prefix);
  // Any user can fill /dev/shm. The daemon then starts, and says so until there is room.
  if (const auto made = canary.Address();
      !made && made.error().reason() != v1::REASON_OUT_OF_MEMORY) {
    return Forward(made);
  }

  StateFile state(state_path, saved);
  FileKeeper files = {config.socket, socket_lock, prefix_lock, state};
  Service service({loop, live_config, files, run_prefix, earlier_runs, *host_memory, canary});
  service.Adopt(saved);
  service.Start(std::move(main), std::move(lane), std::move(metrics_port));
  int last_signal = 0;
  on_signal = [&](int signal) {
    if (signal != SIGHUP) {
      last_signal = signal;
      loop.Stop();
    } else if (last_signal == 0) {
      service.Reload();
    }
  };
  loop.Run();
  service.End(last_signal);
  return {};
}

}  // namespace tensorlease::daemon
