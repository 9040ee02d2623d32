// The frames that a client sends, and those that it makes up when the daemon cannot answer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "deadline.h"
#include "tensorlease/error.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::internal {

// The first frame of a call, in a form that can be sent later than it was made.
class Request {
 public:
  // A message that has a `timeout_us` must hold what is left of the deadline.
  template <typename Message>
  Request(std::string_view method, const Message& message, Deadline deadline = {})
      : deadline_(deadline) {
    Fill(method, message);
    if constexpr (requires { message.timeout_us(); }) {
      patch_ = [](std::uint64_t timeout_us) {
        Message patch;
        patch.set_timeout_us(timeout_us);
        return patch.SerializeAsString();
      };
    }
  }
  static Request OpenSession(const v1::OpenSessionRequest& message);
  static Request InferStream(const v1::InferRequest& message, std::uint32_t window,
                             Deadline deadline);

  bool streaming() const { return streaming_; }
  std::size_t byte_size() const { return frame_.request().size(); }
  Deadline deadline() const { return deadline_; }

  // Adds the fields of another serialised message of the same type.
  void Append(std::string_view fields) { *frame_.mutable_request() += fields; }
  // Lowers its timeout to the time that is left.
  void Restamp();
  std::string Encode(std::uint64_t call);
  // The daemon knows only what was left of the timeout, so this puts the caller's in its error.
  void QuoteTimeout(v1::Frame& answer) const;

 private:
  // Serialises a message that has only a timeout. Appended to another, it overrides that one's.
  using Patch = std::string (*)(std::uint64_t timeout_us);

  void Fill(std::string_view method, const google::protobuf::MessageLite& message);

  v1::Frame frame_;
  bool streaming_ = false;
  Deadline deadline_;
  Patch patch_ = nullptr;
};

std::string CancelFrame(std::uint64_t call);
std::string CreditFrame(std::uint64_t call, std::uint32_t credit);

// The last frame of a call that was sent and will get no answer.
v1::Frame BrokenFrame(const Error& cause);
// The last frame of a call that no daemon received.
v1::Frame RefusedFrame(const Error& cause);
// Whether the daemon refused a call for that reason, without acting on it.
bool WasTurnedAway(const v1::Frame& frame, v1::Reason reason);

// The error for a call that stopped waiting for the next daemon.
Error GaveUpWaiting(bool cancelled, Deadline deadline);
// The error for a call that the daemon did not answer within the grace period.
Error Unanswered(bool cancelled, Deadline deadline);
Error DaemonGone(const std::string& why = "it closed the connection");
Error ClientClosed();
Error ClosedMidCall();

}  // namespace tensorlease::internal
