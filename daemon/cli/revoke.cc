#include <limits>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/connection.h"
#include "config/quantity.h"
#include "config/spelling.h"

namespace tensorlease::daemon {

Result<Exit> RunRevoke(const Options& options) {
  const std::string_view kind = options.lease ? "lease" : "session";
  std::string text = options.lease.value_or(options.session.value_or(""));
  // `status` shows a session as "#9".
  if (text.starts_with('#')) {
    text.erase(0, 1);
  }
  const Result<uint64_t> id = ParseWholeNumber(text, 0, std::numeric_limits<uint64_t>::max());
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
  auto connection = Connection::Open(options.socket);
  RETURN_IF_ERROR(connection);
  RETURN_IF_ERROR(connection->Call(&Api::Revoke, request));
  fmt::print("revoked {} {}\n", kind, *id);
  return Exit::kSuccess;
}

}  // namespace tensorlease::daemon
