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
    // A message waits while the call's connection holds more.
    uint64_t held_bytes = std::numeric_limits<uint64_t>::max();
  };

  GrpcCall(Scheduler& scheduler, const Peer& peer, GrpcConnection& connection, StreamId stream)
      : Call(scheduler, peer), connection_(&connection), stream_(stream) {}

  const std::string& Path() const { return path_; }
  std::optional<std::string_view> Header(std::string_view name) const override;
  // Those that the client set itself, and that may be sent on.
  Headers OwnHeaders() const;

  void SetLimits(const Limits& limits) { limits_ = limits; }
  // `received` gets the next message, or nothing once the client has sent its last. It does not run
  // if the call has ended meanwhile. One at a time.
  void Receive(Function<void(std::optional<std::string>)> received);
  // For other services than ours, whose errors have their own codes.
  void FinishWith(const GrpcStatus& status);

  // The connection tells of what happens with these. They only take note.
  void NoteHeader(std::string_view name, std::string_view value);
  void NoteData(std::string_view bytes) { inbox_.Append(bytes); }
  void NoteEndOfInput() { input_ended_ = true; }
  void NoteClosed();
  // Acts on what was noted. The first time, that begins with handing the call to `serve`.
  void Advance(const Server& serve);

  // Copies out the next bytes of the response, and says how many.
  size_t Fill(std::span<char> room);
  // Null until they are all that is left to send.
  const Headers* DueTrailers() const { return parts_.empty() && trailers_ ? &*trailers_ : nullptr; }
  bool HasOutput() const { return !parts_.empty() || trailers_; }

  GrpcCallPtr Self() { return std::static_pointer_cast<GrpcCall>(shared_from_this()); }

 private:
  struct Part {
    // What is left of it.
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
  // That of the message which the inbox begins with.
  std::optional<MessagePrefix> prefix_;
  // A whole one that is yet to be delivered.
  std::optional<std::string> message_;
  // For a large or compressed message, until it is delivered.
  std::optional<Charge> room_;
  bool input_ended_ = false;
  Function<void(std::optional<std::string>)> received_;
  // While it is set, Deliver is about to look for the next message anyway.
  bool delivering_ = false;

  std::list<Part> parts_;
  std::optional<Headers> trailers_;
  bool responding_ = false;
};

}  // namespace tensorlease::daemon
