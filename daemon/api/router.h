#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "api/call.h"
#include "base/text.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

inline Error TooLarge(uint64_t bytes) {
  return MakeError(v1::REASON_LIMIT_EXCEEDED,
                   fmt::format("a request of {} bytes is above the limit of {}: put large tensors "
                               "in a lease",
                               bytes, FormatBytes(kMaxRequestBytes)));
}

// The methods of the service, by name. Every framing hands its calls to the same router.
class Router {
 public:
  template <typename Owner, typename Request>
  void Add(const std::string& method, Owner* owner,
           void (Owner::*handler)(const CallPtr&, Request&)) {
    methods_[method] = [owner, handler](const CallPtr& call, std::string_view bytes) {
      std::remove_const_t<Request> request;
      if (!request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
        call->TurnAway(
            MakeError(v1::REASON_INVALID_REQUEST,
                      fmt::format("the request is not a valid {}", request.GetTypeName())));
        return;
      }
      if constexpr (requires { request.timeout_us(); }) {
        call->ExpireAfter(request.timeout_us());
      }
      (owner->*handler)(call, request);
    };
  }

  void Dispatch(const std::string& method, const CallPtr& call, std::string_view request) const {
    const auto handler = methods_.find(method);
    if (handler == methods_.end()) {
      call->TurnAway(MakeError(v1::REASON_METHOD_UNKNOWN,
                               fmt::format("there is no method {}", Quoted(method))));
    } else if (request.size() > kMaxRequestBytes) {
      call->TurnAway(TooLarge(request.size()));
    } else if (call->From().held_bytes->Used() > kMaxConnectionBytes) {
      call->TurnAway(
          Fail(v1::REASON_LIMIT_EXCEEDED,
               "the daemon holds over {} for this connection: read its responses, and send "
               "fewer calls at once",
               FormatBytes(kMaxConnectionBytes))
              .value());
    } else {
      call->Hold(kCallBytes + request.size());
      handler->second(call, request);
    }
  }

 private:
  std::map<std::string, std::function<void(const CallPtr&, std::string_view)>> methods_;
};

}  // namespace tensorlease::daemon
