#include <thread>

#include "base/proto_json.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/output_files.h"
#include "cli/status_screen.h"
#include "cli/status_verdict.h"
#include "cli/terminal.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

// One look at the daemon, with the flags parsed.
struct Query {
  std::string socket;
  Duration timeout;
  StatusView view;
  bool json;
};

struct Frame {
  std::string text;
  Exit exit;
};

Result<SessionFilter> ParseFilter(const StatusOptions& options) {
  SessionFilter filter{.sessions = {options.sessions.begin(), options.sessions.end()}};
  for (const std::string& text : options.pids) {
    const Result<uint64_t> pid = ParsePid(text);
    RETURN_IF_ERROR(pid);
    filter.pids.insert(*pid);
  }
  for (const std::string& text : options.users) {
    const Result<uint32_t> uid = ParseUser(text);
    RETURN_IF_ERROR(uid);
    filter.uids.insert(*uid);
  }
  return filter;
}

Result<Query> ParseQuery(const StatusOptions& options) {
  auto socket = FindSocket(options.socket);
  RETURN_IF_ERROR(socket);
  auto timeout = ParseWait(options.timeout);
  RETURN_IF_ERROR(timeout);
  auto filter = ParseFilter(options);
  RETURN_IF_ERROR(filter);
  return Query{.socket = *socket,
               .timeout = *timeout,
               .view = {.filter = *filter, .all_rows = options.all},
               .json = options.json};
}

Result<Frame> Look(const Query& query) {
  auto connection = Connection::Open(query.socket);
  RETURN_IF_ERROR(connection);
  auto status = connection->GetStatus(Detail::kFull, query.timeout);
  RETURN_IF_ERROR(status);
  const bool degraded = FindProblem(*status).has_value();
  const Exit exit = degraded ? Exit::kFailure : Exit::kSuccess;
  if (query.json) {
    return Frame{ToJson(query.view.filter.Apply(*std::move(status))) + '\n', exit};
  }
  const Colour colour = degraded ? Colour::kYellow : Colour::kGreen;
  return Frame{Highlighted(FormatStatus(*status, query.view), colour), exit};
}

std::string FormatDown(const Error& error, bool json) {
  if (json) {
    return fmt::format("{{\"error\":{}}}\n", ToJson(error));
  }
  return Highlighted(fmt::format("DOWN      {}\n", Printable(error.message())), Colour::kRed);
}

// Goes on through restarts of the daemon, until a signal ends it or its output fails.
Result<Exit> KeepLooking(const Query& query, Duration interval) {
  while (true) {
    const Result<Frame> frame = Look(query);
    const std::string text = frame ? frame->text : FormatDown(frame.error(), query.json);
    if (query.json) {
      fmt::print("{}", text);
    } else {
      fmt::print("{}", OnTerminal() ? Redrawn(text) : text + '\n');
    }
    RETURN_IF_ERROR(FlushOutput());
    std::this_thread::sleep_for(interval);
  }
}

}  // namespace

Result<Exit> RunStatus(const StatusOptions& options) {
  auto query = ParseQuery(options);
  RETURN_IF_ERROR(query);
  if (options.watch) {
    auto interval = ParseWait(options.interval);
    RETURN_IF_ERROR(interval);
    return KeepLooking(*query, *interval);
  }
  auto frame = Look(*query);
  if (!frame && ExitFor(frame.error()) == Exit::kUnreachable) {
    fmt::print("{}", FormatDown(frame.error(), query->json));
    return Exit::kUnreachable;
  }
  RETURN_IF_ERROR(frame);
  fmt::print("{}", frame->text);
  return frame->exit;
}

}  // namespace tensorlease::daemon
