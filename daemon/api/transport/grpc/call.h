#pragma once

#include <limits>
#include <list>
#include <optional>
#include <span>

#include "api/transport/grpc/wire.h"
#include "api/transport/inbox.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

class GrpcCall;
class GrpcConnection;

using GrpcCallPtr = std::shared_ptr<GrpcCall>;
using StreamId = int32_t;

// On the wire, a unary call is a stream of one message each way, so one class serves every kind.
class GrpcCall final : public Call {
 public:
  using Server = Function<void(const GrpcCallPtr&) const>;

  struct Limits {
    uint64_t message_bytes = kMaxRequestBytes;
    // A message is not delivered while the connection holds more than this.
    uint64_t held_bytes = std::numeric_limits<uint64_t>::max();
  };

  GrpcCall(Scheduler& scheduler, const Peer& peer, GrpcConnection& connection, StreamId stream)
      : Call(scheduler, peer), connection_(&connection), stream_(stream) {}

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

  // The connection reports events with these. They only record them, and Advance acts.
  void NoteHeader(std::string_view name, std::string_view value);
  void NoteData(std::string_view bytes) { inbox_.Append(bytes); }
  void NoteEndOfInput() { input_ended_ = true; }
  void NoteClosed();
  // Acts on the recorded events. The first time, it hands the call to `serve`.
  void Advance(const Server& serve);

  // Copies out the next bytes of the response, and says how many.
  size_t Fill(std::span<char> room);
  // Null until only the trailers are left to send.
  const Headers* DueTrailers() const { return parts_.empty() && trailers_ ? &*trailers_ : nullptr; }
  bool HasOutput() const { return !parts_.empty() || trailers_; }

  GrpcCallPtr Self() { return std::static_pointer_cast<GrpcCall>(shared_from_this()); }

 private:
  struct Part {
    // The part of the prefix that has not been sent.
    std::string prefix;
    EncodedResponse response;
    size_t sent = 0;
    Task taken;
  };

  void Begin(const Server& serve);
  void Deliver();
  bool AssembleMessage();
  bool FindRoomFor(const MessagePrefix& prefix);
  void GiveBackRoom();
  void DecompressOnWorker(std::string compressed);
  void Refuse(Error error);
  void DiscardInput();

  void WriteResponse(EncodedResponse response) override;
  void WritePart(EncodedResponse response, Task taken) override;
  void WriteEnd() override { WriteTrailers(TrailersFor(GrpcStatus())); }
  void WriteError(const Error& error) override { WriteTrailers(TrailersFor(error)); }
  void WriteTrailers(Headers trailers);
  void Transmit();

  // Null once the stream has closed.
  GrpcConnection* connection_;
  StreamId stream_;
  bool begun_ = false;
  std::string path_;
  Headers headers_;
  size_t header_bytes_ = 0;
  std::optional<TimePoint> deadline_;

  Inbox inbox_;
  Limits limits_;
  // The prefix of the message that is being received.
  std::optional<MessagePrefix> prefix_;
  // A complete message that has not been delivered yet.
  std::optional<std::string> message_;
  // The memory reserved for a large or compressed message, until it is delivered.
  std::optional<Charge> room_;
  bool input_ended_ = false;
  Function<void(std::optional<std::string>)> received_;
  // Set while Deliver is running, since it will look for the next message anyway.
  bool delivering_ = false;

  std::list<Part> parts_;
  std::optional<Headers> trailers_;
  bool responding_ = false;
};

}  // namespace tensorlease::daemon
