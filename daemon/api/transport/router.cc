#include "api/transport/router.h"

#include "api/context.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// The last method belongs to Triton's own API.
bool IsInference(std::string_view method) {
  return method == "Infer" || method == "InferStream" || method == "ModelInfer";
}

}  // namespace

Error TooLarge(uint64_t bytes, uint64_t limit) {
  return MakeError(v1::REASON_LIMIT_EXCEEDED,
                   "a request of {} bytes is above the limit of {}: put large tensors "
                   "in a lease",
                   bytes, FormatBytes(limit));
}

Error UnknownMethod(std::string_view name) {
  return MakeError(v1::REASON_METHOD_UNKNOWN, "there is no method {}", Quoted(name));
}

bool Router::Admit(Call& call, std::string_view method, uint64_t request_bytes) const {
  const Result<> room = request_bytes > kMaxRequestBytes
                            ? Failure(TooLarge(request_bytes))
                            : call.From().CheckRoom(kMaxConnectionBytes);
  if (!room) {
    TurnAway(call, method, room.error());
    return false;
  }
  call.Hold(kCallBytes + request_bytes);
  return true;
}

Result<Router::Request> Router::Parse(std::string_view method, std::string_view bytes) const {
  const auto known = methods_.find(method);
  if (known == methods_.end()) {
    return Failure(UnknownMethod(method));
  }
  std::unique_ptr<Message> message(known->second.prototype->New());
  if (!message->ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Fail(v1::REASON_INVALID_REQUEST, "the request is not a valid {}",
                message->GetTypeName());
  }
  return Request{.method = &known->second, .message = std::move(message)};
}

void Router::Run(const CallPtr& call, std::string_view method, Result<Request> request) const {
  if (request) {
    request->method->handle(call, *request->message);
  } else {
    TurnAway(*call, method, std::move(request.error()));
  }
}

void Router::TurnAway(Call& call, std::string_view method, Error error) const {
  if (IsInference(method) && !call.IsOver()) {
    context_.broker.NoteTurnedAway(call.Who(), "", "", error);
  }
  call.TurnAway(std::move(error));
}

void Router::CountIfAbandoned(Call& call, std::string_view method) const {
  if (IsInference(method)) {
    call.OnAbandoned([this, &call](Abandonment, const Error& cause) {
      context_.broker.NoteTurnedAway(call.Who(), "", "", cause);
    });
  }
}

}  // namespace tensorlease::daemon
