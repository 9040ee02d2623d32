// What systemd gives the daemon, and what it is told. Without systemd, none of this does anything.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "base/scheduler.h"

namespace tensorlease::daemon {

// Listening sockets by their paths.
using ActivatedSockets = std::map<std::string, Fd>;

// Takes the sockets that systemd passed. Fails if one of them has none of the paths.
Result<ActivatedSockets> TakeActivatedSockets(std::span<const std::string> paths);

// Reports the daemon's state to systemd. The loop feeds the watchdog, so a hung loop triggers it.
class Supervisor {
 public:
  // `report` gives the figures for the line that `systemctl status` shows.
  Supervisor(Scheduler& scheduler, Function<v1::GetStatusResponse()> report);

  // Started, or done reloading.
  void Ready();
  void Reloading() const;
  // Nothing but the watchdog is reported after this.
  void Stopping(std::string_view status, Duration at_most);

 private:
  void FeedWatchdog();
  void RefreshStatus();

  Scheduler& scheduler_;
  Function<v1::GetStatusResponse()> report_;
  // Whether anyone listens, and the daemon is not stopping.
  bool reporting_;
  Duration watchdog_period_;
  std::string status_;
  Timer next_feeding_;
  Timer next_refresh_;
};

}  // namespace tensorlease::daemon
