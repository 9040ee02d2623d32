// The subcommands, one file each. They print their results; main prints their errors.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "cli/settings.h"
#include "cli/status_screen.h"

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

inline constexpr Duration kStatusTimeout = std::chrono::seconds(5);

struct StatusOptions {
  std::optional<std::string> socket;
  bool json = false;
  bool watch = false;
  Duration interval = std::chrono::seconds(1);
  Duration timeout = kStatusTimeout;
  StatusView view;
};

struct HealthOptions {
  std::optional<std::string> socket;
  // Otherwise it asks whether the daemon is ready.
  bool live = false;
  // If set, only this one of Triton's models need be ready.
  std::string model;
  std::string version;
  Duration timeout = kStatusTimeout;
};

struct DoctorOptions {
  SettingFlags settings;
  // Who to run the checks as.
  std::optional<uint32_t> user;
  bool gpu = false;
};

struct RevokeOptions {
  std::optional<std::string> socket;
  // Exactly one is set, to a number as `status` shows it.
  std::optional<std::string> lease;
  std::optional<std::string> session;
};

struct ModelsOptions {
  std::optional<std::string> socket;
  // Without it, all models are listed.
  std::optional<std::string> model;
  std::string version;
  bool json = false;
};

// For `unload` too.
struct LoadOptions {
  std::optional<std::string> socket;
  std::string model;
  // Zero means no timeout.
  Duration timeout = {};
};

struct InferOptions {
  std::optional<std::string> socket;
  std::string model;
  std::string version;
  // Each is "NAME=FILE" or "NAME=VALUE".
  std::vector<std::string> inputs;
  // If this is empty, all outputs are requested.
  std::vector<std::string> outputs;
  // Zero means no timeout.
  Duration timeout = {};
  // Without it, the outputs are printed.
  std::optional<std::string> save_folder;
  // The id of a sequence that outlives the command.
  std::optional<std::string> sequence;
  bool start = false;
  bool end = false;
  bool split = false;
  std::map<std::string, std::string> headers;
};

Result<Exit> RunServe(const SettingFlags& flags);
Result<Exit> RunCheckConfig(const SettingFlags& flags);
Result<Exit> RunStatus(const StatusOptions& options);
Result<Exit> RunHealth(const HealthOptions& options);
Result<Exit> RunDoctor(const DoctorOptions& options);
Result<Exit> RunRevoke(const RevokeOptions& options);
Result<Exit> RunModels(const ModelsOptions& options);
Result<Exit> RunLoad(const LoadOptions& options);
Result<Exit> RunUnload(const LoadOptions& options);
Result<Exit> RunInfer(const InferOptions& options);

}  // namespace tensorlease::daemon
