#include "base/result.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "base/text.h"

namespace tensorlease::daemon {

Error MakeError(v1::Reason reason, std::string message) {
  constexpr std::array kMayPass = {
      v1::REASON_TIMEOUT,           v1::REASON_SHUTTING_DOWN,        v1::REASON_DAEMON_UNAVAILABLE,
      v1::REASON_SLICE_BUSY,        v1::REASON_OUT_OF_MEMORY,        v1::REASON_QUOTA_EXCEEDED,
      v1::REASON_MODEL_UNAVAILABLE, v1::REASON_UPSTREAM_UNAVAILABLE, v1::REASON_OVERLOADED,
      v1::REASON_SEQUENCE_IN_USE};
  Error error;
  error.set_reason(reason);
  error.set_message(ValidUtf8(std::move(message)));
  error.set_retryable(std::ranges::count(kMayPass, reason) > 0);
  return error;
}

std::string ReasonName(v1::Reason reason) {
  const std::string& name = v1::Reason_Name(reason);
  return name.substr(name.find('_') + 1);
}

std::string ErrnoText(int error) {
  return std::system_category().message(error);
}

void InvariantBroken(const char* invariant, std::source_location where) {
  fmt::print(stderr, "{}:{}: invariant broken: {}\n", where.file_name(), where.line(), invariant);
  std::abort();
}

}  // namespace tensorlease::daemon
