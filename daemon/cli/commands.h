// The subcommands, one file each. They print their results; main prints their errors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "cli/settings.h"
#include "cli/status_report.h"

namespace tensorlease::daemon {

enum class Exit : uint8_t {
  kSuccess = 0,
  // This is also the status for a degraded daemon.
  kFailure = 1,
  kUnreachable = 2,
  // EX_USAGE. The more common 2 would read as "the daemon is down".
  kUsage = 64,
};

inline Exit ExitFor(const Error& error) {
  const bool down =
      error.reason() == v1::REASON_DAEMON_UNAVAILABLE || error.reason() == v1::REASON_SHUTTING_DOWN;
  return down ? Exit::kUnreachable : Exit::kFailure;
}

// What the command line gave. Each command takes some of these, which main.cc declares and
// explains.
struct Options {
  // For the commands that read the daemon's settings.
  SettingFlags settings;
  std::optional<uint32_t> as_user;
  bool gpu = false;

  // For those that call the daemon.
  std::string socket;
  Duration answer_timeout = std::chrono::seconds(5);
  // For work that may rightly take any time. Zero means no limit.
  Duration time_limit = {};
  std::string model;
  std::string version;
  bool json = false;

  // For `status` and `health`.
  StatusView view;
  bool watch = false;
  Duration interval = std::chrono::seconds(1);
  bool live = false;

  // For `revoke`, which takes exactly one.
  std::optional<std::string> lease;
  std::optional<std::string> session;

  // For `infer`.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string save_folder;
  std::string sequence;
  bool start = false;
  bool end = false;
  bool split = false;
  std::vector<std::pair<std::string, std::string>> headers;
};

Result<Exit> RunServe(const Options& options);
Result<Exit> RunCheckConfig(const Options& options);
Result<Exit> RunStatus(const Options& options);
Result<Exit> RunHealth(const Options& options);
Result<Exit> RunDoctor(const Options& options);
Result<Exit> RunRevoke(const Options& options);
Result<Exit> RunModels(const Options& options);
Result<Exit> RunLoad(const Options& options);
Result<Exit> RunUnload(const Options& options);
Result<Exit> RunInfer(const Options& options);

}  // namespace tensorlease::daemon
