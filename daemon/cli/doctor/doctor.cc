// Finds the settings and the daemon, and decides whose part to play: a client's if the daemon
// answers, else the daemon's own.
#include <grp.h>
#include <pwd.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/dial.h"
#include "cli/doctor/checks.h"
#include "cli/status_words.h"
#include "config/values.h"
#include "memory/host_memory.h"
#include "memory/shm_claim.h"

namespace tensorlease::daemon {
namespace {

constexpr const char* kPackagedFile = "/etc/tensorlease/tensorlease.yaml";
constexpr const char* kPackagedUser = "tensorlease";

Result<> Become(const std::string& user) {
  const Result<uint32_t> uid = ParseUser(user);
  RETURN_IF_ERROR(uid);
  if (*uid == geteuid()) {
    return {};
  }
  // A number need have no entry, as in a container.
  const passwd* entry = getpwuid(*uid);
  const gid_t gid = entry != nullptr ? entry->pw_gid : *uid;
  const int grouped = entry != nullptr ? initgroups(entry->pw_name, gid) : setgroups(0, nullptr);
  if (grouped != 0 || setgid(gid) != 0 || setuid(*uid) != 0) {
    return Fail(v1::REASON_PERMISSION_DENIED, "cannot become {}: {}. Only root can.", Quoted(user),
                ErrnoText(errno));
  }
  return {};
}

// The flags, with the package's file if they name none and are about the package's daemon.
SettingFlags WithPackagedFile(SettingFlags flags) {
  const Result<Config> bare = EffectiveConfig(flags);
  std::error_code error;
  if (!flags.file && bare && bare->socket == kDefaultSocket &&
      std::filesystem::exists(kPackagedFile, error)) {
    flags.file = kPackagedFile;
  }
  return flags;
}

class Doctor {
 public:
  explicit Doctor(const DoctorOptions& options)
      : options_(options), flags_(WithPackagedFile(options.settings)) {}

  Result<Exit> Run() {
    SettingFlags without_file = flags_;
    without_file.file.reset();
    const Result<Config> fallback = EffectiveConfig(without_file);
    RETURN_IF_ERROR(fallback);
    const Result<Config> config = EffectiveConfig(flags_);
    if (options_.user) {
      if (const Result<> became = Become(*options_.user); !became) {
        return Blame("--as", became.error());
      }
    }
    CheckFile(config);

    const Result<> reached = CheckRunningDaemon(config.value_or(*fallback).socket);
    // Where only the permission is lacking, a daemon may well be running.
    if (!reached && reached.error().retryable() && config) {
      CheckWhetherOneCouldStart();
    }
    fmt::print("\n{} found.\n", list_.Faults() == 0 ? "No fault" : Count(list_.Faults(), "fault"));
    if (!reached) {
      return Exit::kUnreachable;
    }
    return list_.Faults() == 0 ? Exit::kSuccess : Exit::kFailure;
  }

 private:
  void CheckFile(const Result<Config>& config) {
    if (!flags_.file) {
      return;
    }
    if (config) {
      list_.Pass("config", *flags_.file + " is valid");
      return;
    }
    // Clients need not be able to read the daemon's file, or the secrets that it names.
    const std::string& message = config.error().message();
    if (!options_.settings.file && message.find(ErrnoText(EACCES)) != std::string::npos) {
      list_.Note("config", "only sudo can check it: " + message);
    } else {
      list_.Fault("config", message);
    }
  }

  Result<> CheckRunningDaemon(const std::string& socket) {
    auto connection = Connection::Open(socket);
    if (!list_.Require("socket", connection)) {
      return Forward(connection);
    }
    list_.Pass("socket", fmt::format("connected to {} as {}", socket, UserName(geteuid())));
    const auto status = connection->GetStatus(Detail::kBrief, kPatience);
    if (!list_.Require("daemon", status)) {
      return Forward(status);
    }
    list_.Pass("daemon", fmt::format("tensorlease {}, pid {}, up {}", status->version(),
                                     status->pid(), Age(status->uptime_ms())));
    for (const auto& [flag, value] : flags_.overrides) {
      if (value && flag != "--socket") {
        list_.Note("daemon", flag + " is ignored: the running daemon has settings of its own");
      }
    }
    CheckAsClient(list_, *connection, socket, options_.gpu);
    return {};
  }

  void CheckWhetherOneCouldStart() {
    // Root would pass checks that the service's user fails, and make files that it does not.
    const bool packaged = flags_.file && std::filesystem::path(*flags_.file).parent_path() ==
                                             std::filesystem::path(kPackagedFile).parent_path();
    if (!options_.user && packaged && geteuid() == 0 && ParseUser(kPackagedUser) &&
        !list_.Require("user", Become(kPackagedUser))) {
      return;
    }
    list_.Note("user", fmt::format("trying what a daemon would, as {}. --as names another user",
                                   UserName(geteuid())));
    // Once more, since this user may be unable to read the file.
    const Result<Config> config = EffectiveConfig(flags_);
    if (!list_.Require("config", config)) {
      return;
    }
    // With something listening, the lock would be found in the hands of the daemon itself.
    if (!Dial(config->socket) && CheckShmIsWritable()) {
      list_.Require("instance", ClaimPrefix(RegionPrefix(config->instance, config->socket)));
    }
    CheckAsDaemon(list_, *config, options_.gpu);
  }

  const DoctorOptions& options_;
  const SettingFlags flags_;
  Checklist list_;
};

}  // namespace

Result<Exit> RunDoctor(const DoctorOptions& options) {
  return Doctor(options).Run();
}

}  // namespace tensorlease::daemon
