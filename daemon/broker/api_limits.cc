#include "broker/api_limits.h"

#include "base/text.h"

namespace tensorlease::daemon {

Result<> CheckNoNul(std::string_view what, std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} holds a NUL: {}", what, Quoted(text));
  }
  return {};
}

Result<> CheckName(std::string_view what, std::string_view name) {
  if (name.size() > kMaxNameBytes) {
    return Fail(v1::REASON_LIMIT_EXCEEDED, "{} is {} bytes long; the limit is {}", what,
                name.size(), kMaxNameBytes);
  }
  return CheckNoNul(what, name);
}

}  // namespace tensorlease::daemon
