#include "base/result.h"

#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

bool MayPass(v1::Reason reason) {
  switch (reason) {
    case v1::REASON_TIMEOUT:
    case v1::REASON_SHUTTING_DOWN:
    case v1::REASON_DAEMON_UNAVAILABLE:
    case v1::REASON_SLICE_BUSY:
    case v1::REASON_OUT_OF_MEMORY:
    case v1::REASON_QUOTA_EXCEEDED:
    case v1::REASON_MODEL_UNAVAILABLE:
    case v1::REASON_UPSTREAM_UNAVAILABLE:
    case v1::REASON_OVERLOADED:
    case v1::REASON_SEQUENCE_IN_USE:
      return true;
    default:
      return false;
  }
}

}  // namespace

Error MakeError(v1::Reason reason, std::string message) {
  Error error;
  error.set_reason(reason);
  error.set_message(ValidUtf8(std::move(message)));
  error.set_retryable(MayPass(reason));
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
