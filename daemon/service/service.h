// The running daemon: its parts, wired together, and the order in which they stop.
#pragma once

#include <memory>
#include <string>

#include "api/context.h"
#include "api/transport/server.h"
#include "broker/broker.h"
#include "service/live_config.h"
#include "service/model_names.h"
#include "service/systemd.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

inline std::string LanePath(const Config& config) {
  return config.socket + ".lane";
}

// Runs the loop until the condition holds, and returns false if the limit passes first.
bool RunUntil(Loop& loop, Function<bool()> condition, Duration limit);

class Service {
 public:
  struct Parts {
    Loop& loop;
    LiveConfig& config;
    Memory& host_memory;
    Memory& cuda_memory;
    Journal& journal;
    // The prefix of this daemon's regions in any run. `run_prefix` is for this run alone.
    std::string prefix;
    std::string run_prefix;
    Triton::SelectOwn select_own_regions;
    Canary& canary;
  };

  explicit Service(const Parts& parts);

  // Takes over what the last daemon saved.
  void Adopt(const SavedItems& items);

  // Opens the metrics port, and accepts connections on both sockets.
  Result<> Listen(ListeningSocket main, ListeningSocket lane);

  // Tells systemd that the daemon serves, and from then on how it fares.
  void AnnounceReady() { supervisor_.Ready(); }

  void Reload();

  // Runs the loop until nothing is left. Call it before destroying the service.
  void Stop();
  // Whether the next daemon needs the saved state even after Stop.
  bool KeepsRegistrations() const { return broker_.KeepsRegistrations(); }

  // Runs the loop until the next daemon can take over. The process must then exit at once: any
  // destructor would undo what that daemon is to find.
  void PrepareHandOver();

 private:
  void ReviewRequests();
  void AnnounceEnd(std::string_view purpose);
  // Waits up to `shutdown_timeout` for the requests that had started by then.
  void FinishRequests(TimePoint started_by);
  void StopStreams(TimePoint started_by);
  void PauseRequests(TimePoint started_after);
  void FinishRecentRequests(TimePoint started_after);
  void RefuseNewWork();
  void TakeCanaryBack();
  v1::GetStatusResponse Report(const Caller& caller, bool brief) const;
  v1::GetStatusResponse BriefReport() const;

  Loop& loop_;
  LiveConfig& live_config_;
  const Config& config_;
  std::string prefix_;
  TimePoint started_;
  Triton triton_;
  Broker broker_;
  ModelNames model_names_;
  ApiContext api_;
  Router router_;
  Server server_;
  std::unique_ptr<Subscription> metrics_;
  Supervisor supervisor_;
  Timer next_review_;
  bool retired_ = false;
};

}  // namespace tensorlease::daemon
