#pragma once

#include <limits>
#include <optional>

#include "api/transport/call.h"
#include "api/transport/grpc/wire.h"

namespace tensorlease::daemon {

class GrpcCall;
class GrpcConnection;

using GrpcCallPtr = std::shared_ptr<GrpcCall>;
using StreamId = int32_t;

// On the wire, a unary call is a stream of one message each way, so one class serves every kind.
class GrpcCall final : public Call {
 public:
  struct Limits {
    uint64_t message_bytes = kMaxRequestBytes;
    // A message is not delivered while the connection holds more than this.
    uint64_t held_bytes = std::numeric_limits<uint64_t>::max();
  };

  GrpcCall(GrpcConnection& connection, StreamId stream);

  const std::string& Path() const { return path_; }
  std::optional<std::string_view> Header(std::string_view name) const override;
  // The headers that the client set itself, and that may be forwarded.
  Headers OwnHeaders() const;

  void SetLimits(const Limits& limits) { limits_ = limits; }
  // `received` gets the next message, or nothing once the client has sent its last. It does not run
  // if the call has ended meanwhile. One at a time.
  void Receive(Function<void(std::optional<std::string>)> received);
  // Ends the call with a raw gRPC status, for services that do not use our reasons.
  void FinishWith(const GrpcStatus& status);

  GrpcCallPtr Self() { return std::static_pointer_cast<GrpcCall>(shared_from_this()); }

 private:
  friend class GrpcConnection;

  // The connection records events while it is inside nghttp2, and Advance then acts on them.
  void NoteHeader(std::string_view name, std::string_view value);
  void NoteClosed();
  void Advance();

  void Begin();
  void Deliver();
  bool AssembleMessage();
  bool FindRoomFor(const Inbox::Prefix& prefix);
  void GiveBackRoom();
  void DecompressOnWorker(std::string compressed);
  void Refuse(Error error);
  void DiscardInput();

  std::string PrefixFor(size_t size) const override;
  void Write(Outgoing response, bool is_last) override;
  void WriteEnd(const Error* error) override;
  void WriteTrailers(Headers trailers);
  void Transmit();
  // Copies out the next bytes of the response, as nghttp2's read callback.
  ssize_t Fill(char* room, size_t size, uint32_t& flags);

  GrpcConnection& connection_;
  StreamId stream_;
  bool closed_ = false;
  bool begun_ = false;
  std::string path_;
  Headers headers_;
  size_t header_bytes_ = 0;
  std::optional<TimePoint> deadline_;

  Inbox inbox_{Inbox::kGrpc};
  Limits limits_;
  // A complete message that has not been delivered yet.
  std::optional<std::string> message_;
  // The memory reserved for a large or compressed message, until it is delivered.
  std::optional<Charge> room_;
  bool input_ended_ = false;
  Function<void(std::optional<std::string>)> received_;
  // Set while Deliver is running, since it will look for the next message anyway.
  bool delivering_ = false;

  Outbox outbox_;
  std::optional<Headers> trailers_;
  bool responding_ = false;
};

}  // namespace tensorlease::daemon
