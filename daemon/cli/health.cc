#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"

namespace tensorlease::daemon {
namespace {

// Full quotas do not count, because taking the daemon out of service would free nothing.
std::optional<std::string> FindObstacle(Connection& connection, const v1::UpstreamStatus& upstream,
                                        const Options& options) {
  if (upstream.refusing()) {
    return upstream.problem();
  }
  if (const Result<> answered =
          connection.AskTriton(options.answer_timeout, options.model, options.version);
      !answered) {
    return answered.error().message();
  }
  if (!upstream.ready()) {
    return "the daemon has yet to try Triton's shared memory";
  }
  return std::nullopt;
}

}  // namespace

Result<Exit> RunHealth(const Options& options) {
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  // gRPC's own health service would not do: its threads answer even when the loop is stuck.
  auto status = connection->GetStatus(Detail::kBrief, options.answer_timeout);
  RETURN_IF_ERROR(status);
  if (options.live) {
    fmt::print("live\n");
    return Exit::kSuccess;
  }
  if (const auto obstacle = FindObstacle(*connection, status->upstream(), options)) {
    fmt::print("not ready: {}\n", Printable(*obstacle));
    return Exit::kFailure;
  }
  fmt::print("ready\n");
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
