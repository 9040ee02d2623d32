// Finds the settings and the daemon. If the daemon answers, doctor runs a client's checks.
// Otherwise it runs the checks that a starting daemon would.
#include <grp.h>
#include <pwd.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"
#include "cli/status_verdict.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

// False in a container, which may have the package but never runs its units.
bool SystemdRuns() {
  std::error_code error;
  return std::filesystem::is_directory("/run/systemd/system", error);
}

Result<> Become(uint32_t uid) {
  if (uid == geteuid()) {
    return {};
  }
  const std::string name = UserName(uid);
  // A uid may have no passwd entry, as in a container.
  const passwd* entry = getpwuid(uid);
  const gid_t gid = entry != nullptr ? entry->pw_gid : uid;
  const int grouped = entry != nullptr ? initgroups(entry->pw_name, gid) : setgroups(0, nullptr);
  if (grouped != 0 || setgid(gid) != 0 || setuid(uid) != 0) {
    return Fail(v1::REASON_PERMISSION_DENIED, "cannot become {}: {}. Only root can.", Quoted(name),
                ErrnoText(errno));
  }
  return {};
}

// The package's instance that the flags are about: by its file, else its socket, else its name.
std::optional<PackagedInstance> FindInstance(const SettingFlags& flags) {
  const auto socket = flags.overrides.contains("--socket")
                          ? std::optional(flags.overrides.at("--socket"))
                          : std::nullopt;
  const Result<std::string> path = FindSocket(socket);
  auto by_socket = path ? PackagedInstance::At(*path, &PackagedInstance::Socket) : std::nullopt;
  if (flags.file) {
    const auto by_file = PackagedInstance::At(*flags.file, &PackagedInstance::File);
    const bool agree = !socket || (by_file && by_socket && by_file->name == by_socket->name);
    return agree ? by_file : std::nullopt;
  }
  if (flags.overrides.contains("--instance") && !socket && SystemdRuns()) {
    return PackagedInstance{.name = flags.overrides.at("--instance")};
  }
  return by_socket;
}

// The flags, completed with those that the instance's unit gives to `serve`.
SettingFlags AsItsUnitDoes(SettingFlags flags, const std::optional<PackagedInstance>& instance) {
  std::error_code error;
  if (!instance || !(flags.file || std::filesystem::exists(instance->File(), error))) {
    return flags;
  }
  flags.file = flags.file.value_or(instance->File());
  if (SystemdRuns()) {
    flags.overrides.try_emplace("--socket", instance->Socket());
    flags.overrides.try_emplace("--instance", instance->name);
  }
  return flags;
}

class Doctor {
 public:
  explicit Doctor(const Options& options)
      : options_(options),
        instance_(FindInstance(options.settings)),
        flags_(AsItsUnitDoes(options.settings, instance_)) {}

  Result<Exit> Run() {
    SettingFlags without_file = flags_;
    without_file.file.reset();
    const Result<Config> fallback = EffectiveConfig(without_file);
    RETURN_IF_ERROR(fallback);
    const Result<Config> config = EffectiveConfig(flags_);
    if (options_.as_user) {
      if (const Result<> became = Become(*options_.as_user); !became) {
        return Blame("--as", became.error());
      }
    }
    CheckFile(config);

    const Result<> reached = CheckRunningDaemon(config.value_or(*fallback));
    // Where only the permission is lacking, a daemon may well be running.
    if (!reached && reached.error().retryable() && config) {
      CheckWhetherOneCouldStart(*config);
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

  Result<> CheckRunningDaemon(const Config& config) {
    const std::string& socket = config.socket;
    auto connection = Connection::Open(socket);
    if (!list_.Require("socket", connection)) {
      return Forward(connection);
    }
    list_.Pass("socket", fmt::format("connected to {} as {}", socket, UserName(geteuid())));
    const auto status = connection->GetStatus(Detail::kBrief);
    if (!list_.Require("daemon", status)) {
      return Forward(status);
    }
    list_.Pass("daemon", fmt::format("tensorlease {}, pid {}, up {}", status->version(),
                                     status->pid(), Age(status->uptime_ms())));
    for (const auto& [flag, value] : options_.settings.overrides) {
      const bool chose_the_daemon = flag == "--socket" || (flag == "--instance" && instance_ &&
                                                           flags_.file && value == instance_->name);
      if (!chose_the_daemon) {
        list_.Note("daemon", flag + " is ignored: the running daemon has settings of its own");
      }
    }
    CheckAsClient(list_, *connection, config, options_.gpu);
    return {};
  }

  // systemd holds an instance's socket even if the unit has no file to start with.
  void CheckUnitHasItsFile(const std::string& socket) {
    if (instance_ && !flags_.file && SystemdRuns() && socket == instance_->Socket() &&
        Dial(socket)) {
      list_.Fault("config", fmt::format("{} needs {}, which is missing or hidden from this user",
                                        instance_->Unit(), instance_->File()));
    }
  }

  void CheckWhetherOneCouldStart(const Config& first_read) {
    CheckUnitHasItsFile(first_read.socket);
    // Check as the service's user. Root would pass checks that it fails, and create files that it
    // cannot.
    const bool packaged =
        flags_.file && PackagedInstance::At(*flags_.file, &PackagedInstance::File);
    const Result<uint32_t> user = ParseUser("tensorlease");
    if (!options_.as_user && packaged && geteuid() == 0 && user &&
        !list_.Require("user", Become(*user))) {
      return;
    }
    list_.Note("user", fmt::format("trying what a daemon would, as {}. --as names another user",
                                   UserName(geteuid())));
    // Load the settings again, since this user may be unable to read the file.
    const Result<Config> config = ReadsOnlyOnce(flags_) ? first_read : EffectiveConfig(flags_);
    if (!list_.Require("config", config)) {
      return;
    }
    CheckAsDaemon(list_, *config, options_.gpu);
  }

  const Options& options_;
  const std::optional<PackagedInstance> instance_;
  const SettingFlags flags_;
  Checklist list_;
};

}  // namespace

Result<Exit> RunDoctor(const Options& options) {
  return Doctor(options).Run();
}

}  // namespace tensorlease::daemon
