#include "frames.h"

#include "messages.h"
#include "socket.h"

namespace tensorlease::internal {

std::string RequestFrame(std::uint64_t call, std::string_view method, const Message& request,
                         std::uint32_t window) {
  v1::Frame frame;
  frame.set_call(call);
  frame.set_method(std::string(method));
  frame.set_window(window);
  if (!request.SerializeToString(frame.mutable_request())) {
    throw Refusal(Reason::kLimitExceeded,
                  "the request takes over 2 GiB. Give large tensors room in a lease.");
  }
  return Encode(frame);
}

std::string CancelFrame(std::uint64_t call) {
  v1::Frame frame;
  frame.set_call(call);
  frame.set_cancel(true);
  return Encode(frame);
}

std::string CreditFrame(std::uint64_t call, std::uint32_t credit) {
  v1::Frame frame;
  frame.set_call(call);
  frame.set_credit(credit);
  return Encode(frame);
}

v1::Frame BrokenFrame(const Error& cause) {
  v1::Frame frame;
  v1::Error& error = *frame.mutable_error();
  error.set_reason(static_cast<v1::Reason>(cause.reason()));
  error.set_message(cause.what());
  error.set_retryable(cause.retryable());
  error.set_outcome(v1::OUTCOME_UNKNOWN);
  return frame;
}

Error DaemonGone(const std::string& why) {
  return Refusal(Reason::kDaemonUnavailable,
                 "lost the tensorlease daemon: " + why + ". Connect again once it is back.");
}

Error ClientClosed() {
  return Refusal(Reason::kSessionUnknown, "the client is closed");
}

Error ClosedMidCall() {
  return Refusal(Reason::kCancelled, "the client was closed meanwhile");
}

}  // namespace tensorlease::internal
