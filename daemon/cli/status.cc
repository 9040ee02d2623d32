#include "base/proto_json.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "cli/status_screen.h"

namespace tensorlease::daemon {

Result<Exit> RunStatus(const StatusOptions& options) {
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  auto status = connection->GetStatus();
  RETURN_IF_ERROR(status);
  fmt::print("{}", options.json ? ToJson(*status) + '\n' : FormatStatus(*status));
  return FindProblem(*status) ? Exit::kFailure : Exit::kSuccess;
}

}  // namespace tensorlease::daemon
