// Finds the settings and the daemon. If the daemon answers, doctor runs a client's checks.
// Otherwise it runs the checks that a starting daemon would.
#include <grp.h>
#include <grpc/support/log.h>
#include <pwd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"
#include "cli/status_report.h"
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
  const auto socket = flags.overrides.find("--socket");
  const bool has_socket = socket != flags.overrides.end();
  const Result<std::string> path = FindSocket(has_socket ? socket->second.text : "");
  auto by_socket = path ? PackagedInstance::At(*path, &PackagedInstance::Socket) : std::nullopt;
  if (!flags.file.empty()) {
    const auto by_file = PackagedInstance::At(flags.file, &PackagedInstance::File);
    return !has_socket || by_file == by_socket ? by_file : std::nullopt;
  }
  if (flags.overrides.contains("--instance") && !has_socket && SystemdRuns()) {
    return PackagedInstance{.name = flags.overrides.at("--instance").text};
  }
  return by_socket;
}

// The flags, completed with those that the instance's unit gives to `serve`.
SettingFlags AsItsUnitDoes(SettingFlags flags, const std::optional<PackagedInstance>& instance) {
  std::error_code error;
  if (instance && flags.file.empty() && std::filesystem::exists(instance->File(), error)) {
    flags.file = instance->File();
  }
  if (instance && !flags.file.empty() && SystemdRuns()) {
    flags.overrides.insert({"--socket", {"socket", instance->Socket()}});
    flags.overrides.insert({"--instance", {"instance", instance->name}});
  }
  return flags;
}

class Doctor {
 public:
  explicit Doctor(const Options& options) : options_(options) {}

  Result<Exit> Run() {
    ASSIGN_OR_RETURN(without_file, EffectiveConfig({.overrides = flags_.overrides}));
    const Result<Config> config = EffectiveConfig(flags_);
    if (options_.as_user) {
      RETURN_IF_ERROR(Blame("--as", Become(*options_.as_user)));
    }
    if (has_file_) {
      CheckFile(config);
    }
    const Result<> reached = CheckRunningDaemon(config.value_or(without_file));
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
    // Clients need not be able to read the daemon's file, or the secrets that it names.
    if (!config && options_.settings.file.empty() &&
        config.error().message().find(ErrnoText(EACCES)) != std::string::npos) {
      list_.Note("config", "only sudo can check it: " + config.error().message());
    } else {
      list_.Require("config", config, flags_.file + " is valid");
    }
  }

  Result<> CheckRunningDaemon(const Config& config) {
    auto connection = Connection::Open(config.socket);
    if (!list_.Require("socket", connection,
                       fmt::format("connected to {} as {}", config.socket, UserName(geteuid())))) {
      return Forward(connection);
    }
    const auto status = connection->GetStatus(Detail::kBrief);
    if (!list_.Require("daemon", status)) {
      return Forward(status);
    }
    list_.Pass("daemon", fmt::format("tensorlease {}, pid {}, up {}", status->version(),
                                     status->pid(), Age(status->uptime_ms())));
    for (const auto& [flag, given] : options_.settings.overrides) {
      const bool chose_the_daemon =
          flag == "--socket" ||
          (flag == "--instance" && instance_ && has_file_ && given.text == instance_->name);
      if (!chose_the_daemon) {
        list_.Note("daemon", flag + " is ignored: the running daemon has settings of its own");
      }
    }
    CheckAsClient(list_, *connection, config, options_.gpu);
    return {};
  }

  void CheckWhetherOneCouldStart(const Config& first_read) {
    // systemd holds an instance's socket even if the unit has no file to start with.
    if (instance_ && !has_file_ && SystemdRuns() && first_read.socket == instance_->Socket() &&
        Dial(first_read.socket)) {
      list_.Fault("config", fmt::format("{} needs {}, which is missing or hidden from this user",
                                        instance_->Unit(), instance_->File()));
    }
    // Check as the service's user. Root would pass checks that it fails, and create files that it
    // cannot.
    const bool packaged = has_file_ && PackagedInstance::At(flags_.file, &PackagedInstance::File);
    const Result<uint32_t> user = ParseUser("tensorlease");
    if (!options_.as_user && packaged && geteuid() == 0 && user &&
        !list_.Require("user", Become(*user))) {
      return;
    }
    list_.Note("user", fmt::format("trying what a daemon would, as {}. --as names another user",
                                   UserName(geteuid())));
    // Load the settings again, since this user may be unable to read the file.
    const Result<Config> config = ReadsOnlyOnce(flags_) ? first_read : EffectiveConfig(flags_);
    if (list_.Require("config", config)) {
      CheckAsDaemon(list_, *config, options_.gpu);
    }
  }

  const Options& options_;
  const std::optional<PackagedInstance> instance_ = FindInstance(options_.settings);
  const SettingFlags flags_ = AsItsUnitDoes(options_.settings, instance_);
  const bool has_file_ = !flags_.file.empty();
  Checklist list_;
};

}  // namespace

Result<Exit> RunDoctor(const Options& options) {
  // gRPC's log would repeat the checklist's faults.
  gpr_set_log_function([](gpr_log_func_args* /*entry*/) {});
  std::signal(SIGPIPE, SIG_IGN);
  return Doctor(options).Run();
}

}  // namespace tensorlease::daemon
