// One call, over gRPC or the lane. It ends exactly once, and ignores later responses, so a handler
// need not check whether its client is still there.
#pragma once

#include <google/protobuf/message_lite.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string_view>

#include "api/transport/buffers.h"
#include "api/transport/connection.h"

namespace tensorlease::daemon {

using Message = google::protobuf::MessageLite;

enum class Abandonment : uint8_t { kTimedOut, kCancelled, kDisconnected };

class Call : public std::enable_shared_from_this<Call>, Immovable {
 public:
  virtual ~Call() { HoldOnly(0); }

  PeerConnection& From() const { return *from_; }
  const Caller& Who() const { return from_->caller; }
  bool IsOver() const { return over_; }

  // Returns nothing if the header is absent, or the transport has no headers.
  virtual std::optional<std::string_view> Header(std::string_view /*name*/) const { return {}; }

  // In microseconds, from the request or from the framing; 0 if there is none.
  uint64_t Timeout() const { return timeout_.count(); }

  // Counts a large response in advance, so that a client cannot request more than it reads.
  virtual void AnnounceResponse(uint64_t bytes) { Hold(bytes); }

  // Counts memory against the call's connection, for as long as the call lives.
  void Hold(uint64_t bytes) { HoldOnly(held_.Amount() + bytes); }
  // Like Hold, but replaces the amount that was counted before.
  void HoldOnly(uint64_t bytes);

  // Ends a unary call.
  template <typename Response>
  void Respond(Response response) {
    if (End()) {
      Encode(std::move(response), nullptr, /*is_last=*/true);
    }
  }

  // Sends one message of a stream. `taken` runs later, when the client is ready for another.
  template <typename Response>
  void Send(Response response, Task taken) {
    if (!over_) {
      Encode(std::move(response), std::move(taken), /*is_last=*/false);
    }
  }
  void EndStream();

  void Fail(Error error);
  // Fails a call that no handler has seen, so that its client knows that nothing ran.
  void TurnAway(Error error);

  // Abandons the call when the timeout has passed; 0 means never.
  void ExpireAfter(uint64_t timeout_us);

  // If the call is abandoned, `hook` runs first, and may fail it with a fuller error.
  void OnAbandoned(Function<void(Abandonment, const Error&)> hook);
  void Abandon(Abandonment how);
  void Abandon(Abandonment how, Error cause);

 protected:
  explicit Call(PeerConnection& from) : from_(from.shared_from_this()) {}

  // What the framing puts before a response of this size.
  virtual std::string PrefixFor(size_t size) const = 0;
  // These must not call back into a handler before they return. `error` is null for a stream that
  // is complete.
  virtual void Write(Outgoing response, bool is_last) = 0;
  virtual void WriteEnd(const Error* error) = 0;

  // Marks the call as ended. Returns false if it had ended already.
  bool End();

  // Runs `write` now, or after the responses that workers are serialising.
  void InOrder(auto write) {
    if (later_writes_.empty()) {
      write();
    } else {
      later_writes_.emplace_back(std::move(write));
    }
  }

 private:
  template <typename Response>
  void Encode(Response response, Task taken, bool is_last) {
    const size_t size = response.ByteSizeLong();
    Outgoing encoded = {PrefixFor(size), {from_->replies, size}, std::move(taken)};
    if (size > kLargeMessageBytes) {
      EncodeOnWorker(std::make_unique<Response>(std::move(response)), std::move(encoded), is_last);
      return;
    }
    const size_t start = encoded.bytes.size();
    encoded.bytes.resize(start + size);
    response.SerializeWithCachedSizesToArray(reinterpret_cast<uint8_t*>(&encoded.bytes[start]));
    InOrder([this, encoded = std::move(encoded), is_last]() mutable {
      Write(std::move(encoded), is_last);
    });
  }

  void EncodeOnWorker(std::unique_ptr<Message> response, Outgoing encoded, bool is_last);

  std::shared_ptr<PeerConnection> from_;
  // A null task keeps the place of a response that a worker is serialising.
  std::list<Task> later_writes_;
  Charge held_;
  bool over_ = false;
  Duration timeout_{0};
  Timer expiry_;
  Function<void(Abandonment, const Error&)> on_abandoned_;
};

using CallPtr = std::shared_ptr<Call>;

// `action` follows "may not" in the error message.
Result<> CheckAdministrator(const Call& call, const char* action);

}  // namespace tensorlease::daemon
