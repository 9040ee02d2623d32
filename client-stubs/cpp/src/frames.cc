#include "frames.h"

#include "messages.h"
#include "socket.h"

namespace tensorlease::internal {

Request Request::OpenSession(const v1::OpenSessionRequest& message) {
  Request request("OpenSession", message);
  request.streaming_ = true;
  return request;
}

Request Request::InferStream(const v1::InferRequest& message, std::uint32_t window,
                             Deadline deadline) {
  v1::InferStreamRequest wrapped;
  *wrapped.mutable_request() = message;
  Request request("InferStream", wrapped, deadline);
  request.streaming_ = true;
  request.frame_.set_window(window);
  request.patch_ = [](std::uint64_t timeout_us) {
    v1::InferStreamRequest patch;
    patch.mutable_request()->set_timeout_us(timeout_us);
    return patch.SerializeAsString();
  };
  return request;
}

void Request::Fill(std::string_view method, const google::protobuf::MessageLite& message) {
  frame_.set_method(std::string(method));
  if (!message.SerializeToString(frame_.mutable_request())) {
    throw Refusal(Reason::kLimitExceeded,
                  "the request takes over 2 GiB. Give large tensors room in a lease.");
  }
}

void Request::Restamp() {
  if (patch_ != nullptr && !deadline_.never()) {
    Append(patch_(Deadline::Microseconds(deadline_.remaining()) + 1));
  }
}

std::string Request::Encode(std::uint64_t call) {
  frame_.set_call(call);
  return internal::Encode(frame_);
}

void Request::QuoteTimeout(v1::Frame& answer) const {
  if (!deadline_.never() && answer.error().reason() == v1::REASON_TIMEOUT) {
    answer.mutable_error()->set_message(deadline_.TimeoutText());
  }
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

v1::Frame RefusedFrame(const Error& cause) {
  v1::Frame frame = BrokenFrame(cause);
  frame.mutable_error()->set_outcome(v1::OUTCOME_NOT_RUN);
  frame.mutable_error()->set_settled(true);
  return frame;
}

bool WasTurnedAway(const v1::Frame& frame, v1::Reason reason) {
  const v1::Error& error = frame.error();
  return error.reason() == reason && error.outcome() != v1::OUTCOME_RAN &&
         error.outcome() != v1::OUTCOME_UNKNOWN;
}

Error GaveUpWaiting(bool cancelled, Deadline deadline) {
  if (cancelled || deadline.passed()) {
    return deadline.GaveUp(cancelled, "while the tensorlease daemon was away");
  }
  return Refusal(Reason::kDaemonUnavailable,
                 "the tensorlease daemon is away, and none came within `reconnect_wait`. Start "
                 "`tensorlease serve`: the client reconnects by itself.");
}

Error Unanswered(bool cancelled, Deadline deadline) {
  return deadline.GaveUp(cancelled,
                         "with no answer from the tensorlease daemon. Is it stopped or hung?");
}

Error DaemonGone(const std::string& why) {
  return Refusal(Reason::kDaemonUnavailable,
                 "lost the tensorlease daemon: " + why + ". The client reconnects by itself.");
}

Error ClientClosed() {
  return Refusal(Reason::kSessionUnknown, "the client is closed");
}

Error ClosedMidCall() {
  return Refusal(Reason::kCancelled, "the client was closed meanwhile");
}

}  // namespace tensorlease::internal
