#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "api/transport/call.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

struct ApiContext;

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

  explicit Router(ApiContext& context) : context_(context) {}
  ApiContext& Context() const { return context_; }

  // A handler returns an error to fail its call. Otherwise it ends the call, now or later.
  template <typename Taken>
  void Add(const std::string& name, Result<> (*handler)(ApiContext&, const CallPtr&, Taken&)) {
    const auto handle = [this, handler](const CallPtr& call, Message& message) {
      auto& request = static_cast<Taken&>(message);
      if constexpr (requires { request.timeout_us(); }) {
        call->ExpireAfter(request.timeout_us());
      }
      if (Result<> handled = handler(context_, call, request); !handled) {
        call->Fail(std::move(handled.error()));
      }
    };
    methods_[name] = {.prototype = &Taken::default_instance(), .handle = handle};
  }

  // Counts the request against its connection. If that holds too much, fails the call and returns
  // false.
  bool Admit(Call& call, std::string_view method, uint64_t request_bytes) const;
  // Safe to call from any thread.
  Result<Request> Parse(std::string_view method, std::string_view bytes) const;
  void Run(const CallPtr& call, std::string_view method, Result<Request> request) const;
  void TurnAway(Call& call, std::string_view method, Error error) const;
  // Counts an inference that is abandoned while its request is still arriving.
  void CountIfAbandoned(Call& call, std::string_view method) const;

 private:
  ApiContext& context_;
  std::map<std::string, Method, std::less<>> methods_;
};

}  // namespace tensorlease::daemon
