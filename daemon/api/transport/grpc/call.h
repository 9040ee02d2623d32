#pragma once

#include <list>
#include <optional>

#include "api/transport/duplex_call.h"
#include "api/transport/grpc/http2.h"
#include "api/transport/grpc/wire.h"
#include "api/transport/inbox.h"
#include "broker/api_limits.h"

namespace tensorlease::daemon {

class GrpcConnection;

// On the wire, a unary call is a stream of one message each way, so one class serves every kind.
class GrpcCall final : public DuplexCall {
 public:
  using Server = Function<void(const std::shared_ptr<GrpcCall>&) const>;

  GrpcCall(Scheduler& scheduler, const Peer& peer, GrpcConnection& connection, StreamId stream)
      : DuplexCall(scheduler, peer), connection_(&connection), stream_(stream) {}

  const std::string& Path() const { return path_; }
  void AcceptMessagesUpTo(uint64_t bytes) { most_message_bytes_ = bytes; }

  std::optional<std::string_view> Header(std::string_view name) const override;
  Headers OwnHeaders() const override;
  void Receive(Function<void(std::optional<std::string>)> received) override;

  // The connection tells of what happens with these. They only take note.
  void NoteHeader(std::string_view name, std::string_view value);
  void NoteData(std::string_view bytes) { inbox_.Append(bytes); }
  void NoteEndOfInput() { input_ended_ = true; }
  void NoteClosed();
  Http2Session::Output Fill(std::span<char> room);
  bool HasOutput() const { return !parts_.empty() || trailers_; }

  // Acts on what was noted. The first time, that begins with handing the call to `serve`.
  void Advance(const Server& serve);
  // Brings the room that it asked the connection for.
  void Admit(Charge room) { room_ = std::move(room); }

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
  bool DeliverNext();
  bool FindRoomFor(const MessagePrefix& prefix);
  void DeliverDecompressed(std::string compressed);
  void Refuse(Error error);
  void DiscardInput();

  void WriteResponse(EncodedResponse response) override;
  void WritePart(EncodedResponse response, Task taken) override;
  void WriteEnd() override { WriteStatus({}); }
  void WriteError(const Error& error) override { WriteTrailers(TrailersFor(error)); }
  void WriteStatus(const GrpcStatus& status) override { WriteTrailers(TrailersFor(status)); }
  void WriteTrailers(Headers trailers);
  void Transmit();

  std::shared_ptr<GrpcCall> Self() {
    return std::static_pointer_cast<GrpcCall>(shared_from_this());
  }

  // Null once the stream has closed.
  GrpcConnection* connection_;
  StreamId stream_;
  bool begun_ = false;
  std::string path_;
  Headers headers_;
  size_t header_bytes_ = 0;
  std::optional<TimePoint> deadline_;

  Inbox inbox_;
  uint64_t most_message_bytes_ = kMaxRequestBytes;
  // That of the message which the inbox begins with.
  std::optional<MessagePrefix> prefix_;
  bool asked_for_room_ = false;
  Charge room_;
  bool input_ended_ = false;
  Function<void(std::optional<std::string>)> received_;
  // While it is set, Deliver is about to look for the next message anyway.
  bool delivering_ = false;

  std::list<Part> parts_;
  std::optional<Headers> trailers_;
  bool responding_ = false;
};

}  // namespace tensorlease::daemon
