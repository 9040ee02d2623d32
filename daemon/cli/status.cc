#include <thread>

#include "base/proto_json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/status_report.h"
#include "cli/terminal.h"

namespace tensorlease::daemon {
namespace {

struct Frame {
  std::string text;
  Exit exit;
};

Frame Look(const std::string& socket, const Options& options) {
  auto status = Connection::Open(socket).and_then(
      [&](Connection daemon) { return daemon.GetStatus(Detail::kFull, options.answer_timeout); });
  if (!status) {
    const std::string line = fmt::format("DOWN      {}\n", Printable(status.error().message()));
    return {options.json ? fmt::format("{{\"error\":{}}}\n", ToJson(status.error()))
                         : Highlighted(line, Colour::kRed),
            ExitFor(status.error())};
  }
  const bool degraded = FindProblem(*status).has_value();
  const Colour colour = degraded ? Colour::kYellow : Colour::kGreen;
  return {options.json ? ToJson(options.view.filter.Apply(*std::move(status))) + '\n'
                       : Highlighted(FormatStatus(*status, options.view), colour),
          degraded ? Exit::kFailure : Exit::kSuccess};
}

}  // namespace

Result<Exit> RunStatus(const Options& options) {
  ASSIGN_OR_RETURN(socket, FindSocket(options.socket));
  // A watch goes on through restarts of the daemon, until a signal ends it or its output fails.
  while (true) {
    Frame frame = Look(socket, options);
    if (options.watch && !options.json) {
      frame.text = OnTerminal() ? Redrawn(frame.text) : frame.text + '\n';
    }
    fmt::print("{}", frame.text);
    if (!options.watch) {
      return frame.exit;
    }
    RETURN_IF_ERROR(FlushOutput());
    std::this_thread::sleep_for(options.interval);
  }
}

}  // namespace tensorlease::daemon
