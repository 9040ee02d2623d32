// What systemd gives the daemon, and what it is told. Without systemd, none of this does anything.
#pragma once

#include <absl/functional/function_ref.h>
#include <systemd/sd-daemon.h>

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

// "Triton at localhost:8001 is ready; 3 sessions, 12 leases, 96 MiB of 2 GiB".
std::string StatusLine(const v1::GetStatusResponse& status);

// Reports the daemon's state to systemd. The loop feeds the watchdog, so a hung loop triggers it.
class Supervisor {
 public:
  explicit Supervisor(Scheduler& scheduler) : scheduler_(scheduler) { FeedWatchdog(); }

  // Updates the line that `systemctl status` shows. It calls `report` only if systemd listens.
  void ShowStatus(absl::FunctionRef<v1::GetStatusResponse()> report) {
    const std::string status = reporting_ ? StatusLine(report()) : "";
    if (status != std::exchange(status_, status)) {
      Notify("STATUS=" + status);
    }
  }

  // Started, or done reloading.
  void Ready() const { Notify("READY=1"); }

  void Reloading() const {
    // Type=notify-reload wants the time, which steady_clock takes from CLOCK_MONOTONIC.
    Notify(
        fmt::format("RELOADING=1\nMONOTONIC_USEC={}", scheduler_.Now().time_since_epoch().count()));
  }

  // Nothing but the watchdog is reported after this.
  void Stopping(std::string_view status, Duration at_most) {
    Notify(fmt::format("STOPPING=1\nSTATUS={}\nEXTEND_TIMEOUT_USEC={}", status, at_most.count()));
    reporting_ = false;
  }

 private:
  void FeedWatchdog() {
    if (uint64_t period = 0; sd_watchdog_enabled(0, &period) > 0) {
      sd_notify(0, "WATCHDOG=1");
      next_feeding_ = scheduler_.After(DurationFromMicros(period) / 4, [this] { FeedWatchdog(); });
    }
  }

  void Notify(const std::string& assignments) const {
    if (reporting_) {
      sd_notify(0, assignments.c_str());
    }
  }

  Scheduler& scheduler_;
  // Whether anyone listens, and the daemon is not stopping.
  bool reporting_ = std::getenv("NOTIFY_SOCKET") != nullptr;
  std::string status_;
  Timer next_feeding_;
};

}  // namespace tensorlease::daemon
