#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "api/transport/call.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

Error TooLarge(uint64_t bytes, uint64_t limit = kMaxRequestBytes);
Error UnknownMethod(std::string_view name);

// The methods of the service, by name. Every framing admits, parses and runs its calls through the
// same router.
class Router {
 public:
  struct Method {
    const Message* prototype;
    std::function<void(const CallPtr&, Message&)> handle;
  };
  struct Request {
    const Method* method;
    std::unique_ptr<Message> message;
  };

  template <typename Owner, typename Taken>
  void Add(const std::string& name, Owner* owner, void (Owner::*handler)(const CallPtr&, Taken&)) {
    const auto handle = [owner, handler](const CallPtr& call, Message& message) {
      auto& request = static_cast<Taken&>(message);
      if constexpr (requires { request.timeout_us(); }) {
        call->ExpireAfter(request.timeout_us());
      }
      (owner->*handler)(call, request);
    };
    methods_[name] = {.prototype = &Taken::default_instance(), .handle = handle};
  }

  // `observer` hears of the inference requests that end before a handler has seen them.
  explicit Router(std::function<void(const Call&, const Error&)> observer)
      : observer_(std::move(observer)) {}

  // Counts the request against its connection. If that holds too much, fails the call and returns
  // false.
  bool Admit(Call& call, std::string_view method, uint64_t request_bytes) const;
  // Safe to call from any thread.
  Result<Request> Parse(std::string_view method, std::string_view bytes) const;
  void Run(const CallPtr& call, std::string_view method, Result<Request> request) const;
  void TurnAway(Call& call, std::string_view method, Error error) const;
  // For a framing that may give up on a call while its request is still arriving.
  void ObserveUntilHandled(Call& call, std::string_view method) const;

 private:
  std::function<void(const Call&, const Error&)> observer_;
  std::map<std::string, Method, std::less<>> methods_;
};

}  // namespace tensorlease::daemon
