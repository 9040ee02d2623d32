// The command line: declares the arguments, runs one subcommand and reports how it went.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <limits>
#include <map>
#include <set>
#include <sstream>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "config/address.h"
#include "config/keys.h"
#include "config/quantity.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

constexpr const char* kProgram = "tensorlease";

void Complain(std::string_view message) {
  const std::string line = fmt::format("{}: {}\n", kProgram, Printable(message));
  std::fflush(stdout);
  std::fputs(line.c_str(), stderr);
}

Result<Duration> ParseWait(std::string_view text) {
  Result<Duration> wait = ParseDuration(text);
  if (wait == Duration::zero()) {
    wait = Mistake("{} must be more than zero. Give a time like 2s.", Quoted(text));
  }
  return wait;
}

Result<uint64_t> ParsePid(std::string_view text) {
  return ParseWholeNumber(text, 0, std::numeric_limits<uint32_t>::max());
}

// CLI11 would take an empty value, as from a script's unset variable, for a flag that is left out.
Result<std::string> ParseNotEmpty(const std::string& text) {
  if (text.empty()) {
    return Mistake("the value is empty. Give one, or leave the flag out.");
  }
  return text;
}

// The error leaves the text out, since a header may be a secret.
Result<std::pair<std::string, std::string>> ParseHeaderFlag(const std::string& text) {
  const size_t equals = text.find('=');
  if (equals == std::string::npos || text.find(':') < equals) {
    return Mistake("write it as NAME=VALUE, like x-tenant=blue.");
  }
  return std::pair(ValidUtf8(text.substr(0, equals)), ValidUtf8(text.substr(equals + 1)));
}

template <typename T>
void Store(T& target, auto value) {
  target = std::move(value);
}

template <typename T>
void Store(std::set<T>& target, auto value) {
  target.insert(std::move(value));
}

template <typename Key, typename T>
void Store(std::map<Key, T>& target, auto entry) {
  target.insert_or_assign(entry.first, entry.second);
}

// A value that `parse` refuses is a usage error, so that a typo never exits with the degraded
// status.
CLI::Option* AddParsed(CLI::App& command, const char* name, const char* placeholder, auto& target,
                       auto parse, const std::string& help) {
  const auto store = [&target, parse](const std::string& text) {
    const auto value = parse(text);
    if (!value) {
      throw CLI::ValidationError(value.error().message());
    }
    Store(target, *value);
  };
  return command.add_option(name)->description(help)->type_name(placeholder)->each(store);
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_help_flag("-h,--help", "Print this help and exit");
    app_.set_version_flag("-V,--version", "tensorlease " TENSORLEASE_VERSION,
                          "Print the version and exit");
    app_.require_subcommand(0, 1);
    app_.get_formatter()->column_width(28);
    app_.get_formatter()->label("SUBCOMMAND", "COMMAND");
    AddSettingFlags(Add("serve", "Run the daemon until SIGTERM or SIGINT", RunServe), "--config");
    AddStatus();
    AddHealth();
    AddDoctor();
    AddRevoke();
    AddModels();
    AddLoad("load", "Load a model, or reload it", RunLoad);
    AddLoad("unload", "Unload a model", RunUnload);
    AddInfer();
    AddSettingFlags(
        Add("check-config", "Print the settings that `serve` would run with", RunCheckConfig),
        "CONFIG,--config");
    for (CLI::App* command : app_.get_subcommands({})) {
      if (command->get_option_no_throw("--socket") == nullptr) {
        AddSocketFlag(*command);
      }
    }
    app_.footer(
        "Run 'tensorlease COMMAND --help' for a command's arguments, and\n'tensorlease doctor' if "
        "something does not work.");
  }

  Exit Run(std::vector<std::string> arguments) {
    // `help [COMMAND]` and `version` are what people try first.
    if (!arguments.empty() && (arguments.front() == "help" || arguments.front() == "version")) {
      arguments.push_back("--" + arguments.front());
      arguments.erase(arguments.begin());
    }
    try {
      app_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::Success& request) {
      std::ostringstream text;
      app_.exit(request, text);
      fmt::print("{}", text.str());
      return Exit::kSuccess;
    } catch (const CLI::ParseError& error) {
      return Misused(error);
    }
    if (app_.get_subcommands().empty()) {
      std::fputs(app_.help().c_str(), stderr);
      return Exit::kUsage;
    }
    const Result<Exit> outcome = actions_.at(app_.get_subcommands().front()->get_name())(options_);
    if (outcome) {
      return *outcome;
    }
    Complain(outcome.error().message());
    return ExitFor(outcome.error());
  }

 private:
  using Action = Result<Exit> (*)(const Options&);

  CLI::App& Add(const std::string& name, const std::string& summary, Action action) {
    actions_[name] = action;
    return *app_.add_subcommand(name, summary)->group("Commands");
  }

  void AddSettingFlags(CLI::App& command, const char* file_names) {
    SettingFlags& flags = options_.settings;
    command.add_option(file_names, flags.file, "A YAML file of settings, which flags override")
        ->type_name("FILE");
    for (const Override& entry : kOverrides) {
      const auto check = [&entry](const std::string& text) {
        Config scratch;
        return SetValue(scratch, entry.key, text).map([&] { return std::pair(entry.flag, text); });
      };
      AddParsed(command, entry.flag, entry.placeholder, flags.overrides, check, entry.help);
    }
  }

  void AddSocketFlag(CLI::App& command) {
    AddParsed(command, "--socket", "PATH", options_.socket, ParseSocketPath,
              "The daemon's socket. Default: $TENSORLEASE_SOCKET, else\n"
              "/run/tensorlease/tensorlease.sock, or one of your own\n"
              "if you are not root and that folder is absent");
  }

  void AddTimeoutFlag(CLI::App& command) {
    AddParsed(command, "--timeout", "TIME", options_.answer_timeout, ParseWait,
              "How long the daemon has to answer. Default: 5s");
  }

  void AddTimeLimitFlag(CLI::App& command) {
    AddParsed(command, "--timeout", "TIME", options_.time_limit, ParseDuration,
              "Give up after this long, such as 500ms or 2m");
  }

  CLI::Option* AddVersionFlag(CLI::App& command) {
    return command
        .add_option("--model-version", options_.version, "Default: the one that Triton picks")
        ->type_name("N");
  }

  void AddStatus() {
    CLI::App& command =
        Add("status", "Show whether all is well, and who holds which leases", RunStatus);
    command.add_flag("--json", options_.json, "Print JSON");
    command.add_flag("--all", options_.view.all_rows, "Show every row of long tables");
    CLI::Option* watch = command.add_flag("--watch", options_.watch, "Repeat until interrupted");
    AddParsed(command, "--interval", "TIME", options_.interval, ParseWait,
              "Between repeats. Default: 1s")
        ->needs(watch);
    SessionFilter& filter = options_.view.filter;
    AddParsed(command, "--pid", "N", filter.pids, ParsePid,
              "Only the sessions of this process; repeatable")
        ->take_all();
    AddParsed(command, "--user", "USER", filter.uids, ParseUser,
              "Only the sessions of this user; repeatable")
        ->take_all();
    command.add_option("--session", filter.sessions, "Only this session; repeatable")
        ->allow_extra_args(false)
        ->type_name("N|NAME");
    AddTimeoutFlag(command);
    command.footer("Exits with 0 if healthy, 1 if degraded, 2 if the daemon cannot be reached.");
  }

  void AddHealth() {
    CLI::App& command = Add("health", "Answer a liveness or readiness probe", RunHealth);
    CLI::Option* live =
        command.add_flag("--live", options_.live, "Ask only that the daemon answers");
    command.add_flag("--ready")
        ->description("Ask also that Triton is ready and takes its memory. Default")
        ->excludes(live);
    CLI::Option* model =
        command
            .add_option("--model", options_.model, "Of Triton's models, only this need be ready")
            ->type_name("NAME")
            ->excludes(live);
    AddVersionFlag(command)->needs(model);
    AddTimeoutFlag(command);
    command.footer("Exits with 0 if so, 1 if not ready, 2 if the daemon cannot be reached.");
  }

  void AddDoctor() {
    CLI::App& command =
        Add("doctor", "Try each step from socket to Triton, and say what to fix", RunDoctor);
    AddParsed(command, "--as", "USER", options_.as_user, ParseUser, "Try as this user; needs root");
    command.add_flag("--gpu", options_.gpu, "Try GPU memory too, and count its lack as a fault");
    AddSettingFlags(command, "--config");
    command.footer(
        "If no daemon answers, it tries what 'serve' would do with these settings.\n"
        "Exits with 0 if all is well, 1 on a fault, 2 if the daemon cannot be reached.");
  }

  void AddRevoke() {
    CLI::App& command = Add("revoke", "Take a lease from its session, or end a session", RunRevoke);
    CLI::Option* lease =
        command.add_option("--lease", options_.lease, "The lease to take")->type_name("N");
    command.add_option("--session", options_.session, "The session to end")
        ->type_name("N")
        ->excludes(lease);
    command.footer("For administrators. 'tensorlease status' shows the numbers.");
    command.callback([this] {
      if (!options_.lease && !options_.session) {
        throw CLI::RequiredError("--lease or --session");
      }
    });
  }

  void AddModels() {
    CLI::App& command = Add("models", "List Triton's models, or describe one", RunModels);
    CLI::Option* name = command.add_option("NAME", options_.model, "The model to describe");
    name->type_name("");
    AddVersionFlag(command)->needs(name);
    command.add_flag("--json", options_.json, "Print JSON");
  }

  void AddLoad(const char* name, const char* summary, Action run) {
    CLI::App& command = Add(name, summary, run);
    command.add_option("MODEL", options_.model, "As 'tensorlease models' lists it")
        ->required()
        ->type_name("");
    AddTimeLimitFlag(command);
    command.footer("For administrators. Triton must run with explicit model control.");
  }

  void AddInfer() {
    CLI::App& command =
        Add("infer", "Run a model on .npy files or values; print or save its outputs", RunInfer);
    command.add_option("MODEL", options_.model, "The model to run")->required()->type_name("");
    command
        .add_option("INPUT", options_.inputs,
                    "NAME=FILE|VALUE: a .npy file, - for standard input,\na number, text or a list")
        ->type_name("");
    AddParsed(command, "--save", "FOLDER", options_.save_folder, ParseNotEmpty,
              "Save each output there, as NAME.npy");
    command.add_option("--output", options_.outputs, "Ask only for this output; repeatable")
        ->allow_extra_args(false)
        ->type_name("NAME");
    AddVersionFlag(command);
    CLI::Option* sequence = AddParsed(command, "--sequence", "ID", options_.sequence, ParseNotEmpty,
                                      "Run as a step of this sequence: a number or text");
    command.add_flag("--start", options_.start, "The step is the sequence's first")
        ->needs(sequence);
    command.add_flag("--end", options_.end, "The step is the sequence's last")->needs(sequence);
    command
        .add_flag("--split", options_.split, "Take any number of rows, and send them in batches")
        ->excludes(sequence);
    AddParsed(command, "--header", "NAME=VALUE", options_.headers, ParseHeaderFlag,
              "Send this header to Triton; repeatable")
        ->take_all();
    AddTimeLimitFlag(command);
    command.footer(
        "Examples:\n"
        "  tensorlease infer detector images=batch.npy --save results\n"
        "  tensorlease infer writer text_input='Once upon' max_tokens=20\n"
        "  tensorlease infer tracker 'ids=[1, 2, 3]' --sequence 7 --start");
  }

  // What is wrong with the first argument that `command` had no use for, if there is one.
  static std::optional<std::string> FindStrayArgument(const CLI::App& command) {
    const std::vector<std::string> strays = command.remaining();
    if (strays.empty()) {
      return std::nullopt;
    }
    const std::string& stray = strays.front();
    if (command.get_parent() == nullptr && stray.starts_with("--socket")) {
      return "'--socket' goes after the command.";
    }
    std::vector<std::string> choices;
    if (stray.starts_with('-')) {
      for (const CLI::Option* option : command.get_options(&CLI::Option::nonpositional)) {
        choices.push_back(option->get_name());
      }
      return fmt::format("unknown option {}. {}", Quoted(stray), SuggestSpelling(stray, choices));
    }
    for (const CLI::App* subcommand : command.get_subcommands({})) {
      choices.push_back(subcommand->get_name());
    }
    if (choices.empty()) {
      return fmt::format("unexpected argument {}.", Quoted(stray));
    }
    return fmt::format("unknown command {}. {}", Quoted(stray), SuggestSpelling(stray, choices));
  }

  Exit Misused(const CLI::ParseError& error) const {
    std::optional<std::string> stray = FindStrayArgument(app_);
    std::string invocation = kProgram;
    for (const CLI::App* command : app_.get_subcommands()) {
      stray = stray ? stray : FindStrayArgument(*command);
      invocation += " " + command->get_name();
    }
    Complain(stray.value_or(error.what()));
    fmt::print(stderr, "Try '{} --help'.\n", invocation);
    return Exit::kUsage;
  }

  CLI::App app_{"Safe zero-copy inference on NVIDIA Triton.", kProgram};
  std::map<std::string, Action> actions_;
  Options options_;
};

Exit Main(int argc, char** argv) {
  try {
    const Exit exit = CommandLine().Run({argv + std::min(argc, 1), argv + argc});
    const Result<> flushed = FlushOutput();
    if (flushed) {
      return exit;
    }
    Complain(flushed.error().message());
  } catch (const std::bad_alloc&) {
    Complain("out of memory");
  } catch (const std::exception& error) {
    Complain(error.what());
  }
  return Exit::kFailure;
}

}  // namespace
}  // namespace tensorlease::daemon

int main(int argc, char** argv) {
  return static_cast<int>(tensorlease::daemon::Main(argc, argv));
}
