// The command line: declares the arguments, runs one subcommand and reports how it went.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <sstream>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/terminal.h"
#include "config/keys.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

void Complain(std::string_view message) {
  std::fflush(stdout);
  std::fputs(fmt::format("tensorlease: {}\n", Printable(message)).c_str(), stderr);
}

Result<Duration> ParseWait(std::string_view text) {
  if (ParseDuration(text) == Duration::zero()) {
    return Mistake("{} must be more than zero. Give a time like 2s.", Quoted(text));
  }
  return ParseDuration(text);
}

Result<uint32_t> ParsePid(std::string_view text) {
  return ParseWholeNumber(text, 0, UINT32_MAX);
}

Result<std::string> AnyText(const std::string& text) {
  return text;
}

// An empty value, as from a script's unset variable, must not pass for a flag that is left out.
Result<std::string> NotEmpty(const std::string& text) {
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

// Declares the arguments of one subcommand.
struct Command {
  // An argument whose value is assigned to `target`, or added to it if that is a container. One
  // that `parse` refuses is a usage error, so that a typo never exits with the degraded status.
  template <typename Parse = decltype(&AnyText)>
  CLI::Option* Value(const char* name, const char* placeholder, auto& target, const char* help,
                     Parse parse = AnyText) const {
    const auto store = [&target, parse](const std::string& text) {
      const auto value = parse(text);
      if (!value) {
        throw CLI::ValidationError(value.error().message());
      }
      if constexpr (requires { target.insert(target.end(), *value); }) {
        target.insert(target.end(), *value);
      } else {
        target = *value;
      }
    };
    return app.add_option(name)->description(help)->type_name(placeholder)->each(store);
  }

  // A flag that overrides a key of the file.
  void Setting(const char* flag, const char* placeholder, const char* key, const char* help) const {
    Value(flag, placeholder, options.settings.overrides, help, [=](const std::string& text) {
      Config scratch;
      return SetValue(scratch, key, text).map([&] { return std::pair(flag, Override{key, text}); });
    });
  }

  void Settings(const char* file_names) const {
    Value(file_names, "FILE", options.settings.file,
          "A YAML file of settings, which flags override", NotEmpty);
    Setting("--socket", "PATH", "socket",
            "The daemon's socket. Default: the file's, else\n"
            "$TENSORLEASE_SOCKET, else /run/tensorlease/tensorlease.sock,\n"
            "or one of your own if you are not root and that folder is absent");
    Setting("--upstream", "ADDRESS", "upstream.address",
            "Triton's gRPC port. Default: localhost:8001");
    Setting("--upstream-http", "ADDRESS", "upstream.http_address",
            "Triton's HTTP port. Default: 8000, if it is on local port 8001");
    Setting("--upstream-user", "USER", "upstream.user",
            "The user that Triton runs as, if neither root nor this one");
    Setting("--instance", "NAME", "instance",
            "Names the files in /dev/shm. Default: from the socket's path");
    Setting("--log-level", "LEVEL", "log_level", "debug, info, warning or error. Default: info");
  }

  void AnswerTimeout() const {
    Value("--timeout", "TIME", options.answer_timeout,
          "How long the daemon has to answer. Default: 5s", ParseWait);
  }

  void TimeLimit() const {
    Value("--timeout", "TIME", options.time_limit, "Give up after this long, such as 500ms or 2m",
          ParseDuration);
  }

  CLI::Option* Version() const {
    return Value("--model-version", "N", options.version, "Default: the one that Triton picks");
  }

  void Serve() const { Settings("--config"); }
  void CheckConfig() const { Settings("CONFIG,--config"); }

  void Status() const {
    app.add_flag("--json", options.json, "Print JSON");
    app.add_flag("--all", options.view.all_rows, "Show every row of long tables");
    app.add_flag("--watch", options.watch, "Repeat until interrupted");
    Value("--interval", "TIME", options.interval, "Between repeats. Default: 1s", ParseWait)
        ->needs("--watch");
    SessionFilter& filter = options.view.filter;
    Value("--pid", "N", filter.pids, "Only the sessions of this process; repeatable", ParsePid)
        ->take_all();
    Value("--user", "USER", filter.uids, "Only the sessions of this user; repeatable", ParseUser)
        ->take_all();
    Value("--session", "N|NAME", filter.sessions, "Only this session; repeatable")->take_all();
    AnswerTimeout();
    app.footer("Exits with 0 if healthy, 1 if degraded, 2 if the daemon cannot be reached.");
  }

  void Health() const {
    app.add_flag("--live", options.live, "Ask only that the daemon answers");
    app.add_flag("--ready")
        ->description("Ask also that Triton is ready and takes its memory. Default")
        ->excludes("--live");
    Value("--model", "NAME", options.model, "Of Triton's models, only this need be ready")
        ->excludes("--live");
    Version()->needs("--model");
    AnswerTimeout();
    app.footer("Exits with 0 if so, 1 if not ready, 2 if the daemon cannot be reached.");
  }

  void Doctor() const {
    Value("--as", "USER", options.as_user, "Try as this user; needs root", ParseUser);
    app.add_flag("--gpu", options.gpu, "Try GPU memory too, and count its lack as a fault");
    Settings("--config");
    app.footer(
        "If no daemon answers, it tries what 'serve' would do with these settings.\n"
        "Exits with 0 if all is well, 1 on a fault, 2 if the daemon cannot be reached.");
  }

  void Revoke() const {
    Value("--lease", "N", options.lease, "The lease to take");
    Value("--session", "N", options.session, "The session to end")->excludes("--lease");
    app.footer("For administrators. 'tensorlease status' shows the numbers.");
    app.callback([&given = options] {
      if (!given.lease && !given.session) {
        throw CLI::RequiredError("--lease or --session");
      }
    });
  }

  void Models() const {
    Value("NAME", "", options.model, "The model to describe");
    Version()->needs("NAME");
    app.add_flag("--json", options.json, "Print JSON");
  }

  void Load() const {
    Value("MODEL", "", options.model, "As 'tensorlease models' lists it")->required();
    TimeLimit();
    app.footer("For administrators. Triton must run with explicit model control.");
  }

  void Infer() const {
    Value("MODEL", "", options.model, "The model to run")->required();
    app.add_option("INPUT", options.inputs,
                   "NAME=FILE|VALUE: a .npy file, - for standard input,\na number, text or a list")
        ->type_name("");
    Value("--save", "FOLDER", options.save_folder, "Save each output there, as NAME.npy", NotEmpty);
    Value("--output", "NAME", options.outputs, "Ask only for this output; repeatable")->take_all();
    Version();
    CLI::Option* sequence = Value("--sequence", "ID", options.sequence,
                                  "Run as a step of this sequence: a number or text", NotEmpty);
    app.add_flag("--start", options.start, "The step is the sequence's first")->needs(sequence);
    app.add_flag("--end", options.end, "The step is the sequence's last")->needs(sequence);
    app.add_flag("--split", options.split, "Take any number of rows, and send them in batches")
        ->excludes(sequence);
    Value("--header", "NAME=VALUE", options.headers, "Send this header to Triton; repeatable",
          ParseHeaderFlag)
        ->take_all();
    TimeLimit();
    app.footer(
        "Examples:\n"
        "  tensorlease infer detector images=batch.npy --save results\n"
        "  tensorlease infer writer text_input='Once upon' max_tokens=20\n"
        "  tensorlease infer tracker 'ids=[1, 2, 3]' --sequence 7 --start");
  }

  CLI::App& app;
  Options& options;
};

struct Subcommand {
  std::string name;
  const char* summary;
  void (Command::*declare)() const;
  Result<Exit> (*run)(const Options&);
};

const std::vector<Subcommand> kSubcommands = {
    {"serve", "Run the daemon until SIGTERM or SIGINT", &Command::Serve, RunServe},
    {"status", "Show whether all is well, and who holds which leases", &Command::Status, RunStatus},
    {"health", "Answer a liveness or readiness probe", &Command::Health, RunHealth},
    {"doctor", "Try each step from socket to Triton, and say what to fix", &Command::Doctor,
     RunDoctor},
    {"revoke", "Take a lease from its session, or end a session", &Command::Revoke, RunRevoke},
    {"models", "List Triton's models, or describe one", &Command::Models, RunModels},
    {"load", "Load a model, or reload it", &Command::Load, RunLoad},
    {"unload", "Unload a model", &Command::Load, RunUnload},
    {"infer", "Run a model on .npy files or values; print or save its outputs", &Command::Infer,
     RunInfer},
    {"check-config", "Print the settings that `serve` would run with", &Command::CheckConfig,
     RunCheckConfig}};

void Declare(CLI::App& program, Options& options) {
  program.set_help_flag("-h,--help", "Print this help and exit");
  program.set_version_flag("-V,--version", "tensorlease " TENSORLEASE_VERSION,
                           "Print the version and exit");
  program.require_subcommand(0, 1);
  program.get_formatter()->column_width(28);
  program.get_formatter()->label("SUBCOMMAND", "COMMAND");
  for (const Subcommand& entry : kSubcommands) {
    const Command command = {*program.add_subcommand(entry.name, entry.summary)->group("Commands"),
                             options};
    (command.*entry.declare)();
    if (command.app.get_option_no_throw("--socket") == nullptr) {
      command.Value("--socket", "PATH", options.socket,
                    "The daemon's socket. Default: $TENSORLEASE_SOCKET, else\n"
                    "/run/tensorlease/tensorlease.sock, or one of your own\n"
                    "if you are not root and that folder is absent",
                    ParseSocketPath);
    }
  }
  program.footer(
      "Run 'tensorlease COMMAND --help' for a command's arguments, and\n'tensorlease doctor' if "
      "something does not work.");
}

// Says what is wrong with an argument that `command` had no use for.
std::string ExplainStray(const CLI::App& command, const std::string& stray) {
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
  if (command.get_parent() != nullptr) {
    return fmt::format("unexpected argument {}.", Quoted(stray));
  }
  std::ranges::transform(kSubcommands, std::back_inserter(choices), &Subcommand::name);
  return fmt::format("unknown command {}. {}", Quoted(stray), SuggestSpelling(stray, choices));
}

Exit Misused(const CLI::App& program, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = program.get_subcommands();
  const CLI::App& culprit = chosen.empty() || !program.remaining().empty() ? program : *chosen[0];
  const std::vector<std::string> strays = culprit.remaining();
  Complain(strays.empty() ? error.what() : ExplainStray(culprit, strays.front()));
  fmt::print(stderr, "Try 'tensorlease {}--help'.\n",
             chosen.empty() ? "" : chosen[0]->get_name() + " ");
  return Exit::kUsage;
}

Exit Run(std::vector<std::string> arguments) {
  CLI::App program("Safe zero-copy inference on NVIDIA Triton.", "tensorlease");
  Options options;
  Declare(program, options);
  // `help [COMMAND]` and `version` are what people try first.
  if (!arguments.empty() && (arguments.front() == "help" || arguments.front() == "version")) {
    arguments.push_back("--" + arguments.front());
    arguments.erase(arguments.begin());
  }
  try {
    program.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    program.exit(request, text);
    fmt::print("{}", text.str());
    return Exit::kSuccess;
  } catch (const CLI::ParseError& error) {
    return Misused(program, error);
  }
  if (program.get_subcommands().empty()) {
    std::fputs(program.help().c_str(), stderr);
    return Exit::kUsage;
  }
  const std::string name = program.get_subcommands().front()->get_name();
  const Result<Exit> outcome =
      std::ranges::find(kSubcommands, name, &Subcommand::name)->run(options);
  if (!outcome) {
    Complain(outcome.error().message());
  }
  return outcome ? *outcome : ExitFor(outcome.error());
}

Exit Main(int argc, char** argv) {
  try {
    const Exit exit = Run({argv + std::min(argc, 1), argv + argc});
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
