// What systemd gives the daemon, and what it is told. Without systemd, none of this does anything.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdlib>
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
  explicit Supervisor(Scheduler& scheduler) : scheduler_(scheduler) { FeedWatchdog(); }

  // Updates the line that `systemctl status` shows. It calls `report` only if systemd listens.
  void ShowStatus(absl::FunctionRef<v1::GetStatusResponse()> report);
  // Started, or done reloading.
  void Ready() const;
  void Reloading() const;
  // Nothing but the watchdog is reported after this.
  void Stopping(std::string_view status, Duration at_most);

 private:
  void FeedWatchdog();
  void Notify(const std::string& assignments) const;

  Scheduler& scheduler_;
  // Whether anyone listens, and the daemon is not stopping.
  bool reporting_ = std::getenv("NOTIFY_SOCKET") != nullptr;
  std::string status_;
  Timer next_feeding_;
};

}  // namespace tensorlease::daemon
