#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {

Result<Exit> RunRevoke(const Options& options) {
  const std::string_view kind = options.lease ? "lease" : "session";
  const std::string text = options.lease ? *options.lease : *options.session;
  // `status` shows a session as "#9".
  const auto id = ParseWholeNumber(text.substr(text.starts_with('#') ? 1 : 0), 0, UINT64_MAX);
  if (!id) {
    return Mistake("{} is not the number of a {}. `tensorlease status` shows the numbers.",
                   Quoted(text), kind);
  }
  v1::RevokeRequest request;
  if (options.lease) {
    request.set_lease_id(*id);
  } else {
    request.set_session_id(*id);
  }
  ASSIGN_OR_RETURN(connection, Connection::Open(options.socket));
  RETURN_IF_ERROR(connection.Call(&Api::Revoke, request));
  fmt::print("revoked {} {}\n", kind, *id);
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
