#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"

namespace tensorlease::daemon {
namespace {

Exit NotReady(const std::string& obstacle) {
  fmt::print("not ready: {}\n", Printable(obstacle));
  return Exit::kFailure;
}

}  // namespace

Result<Exit> RunHealth(const Options& options) {
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  // gRPC's own health service would not do: its threads answer even when the loop is stuck.
  ASSIGN_OR_RETURN(status, connection.GetStatus(Detail::kBrief, options.answer_timeout));
  if (options.live) {
    fmt::print("live\n");
    return Exit::kSuccess;
  }
  // Full quotas do not count, because taking the daemon out of service would free nothing.
  if (status.upstream().refusing()) {
    return NotReady(status.upstream().problem());
  }
  const auto answer = connection.AskTriton(options.answer_timeout, options.model, options.version);
  if (!answer) {
    return NotReady(answer.error().message());
  }
  if (!status.upstream().ready()) {
    return NotReady("the daemon has yet to try Triton's shared memory");
  }
  fmt::print("ready\n");
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
