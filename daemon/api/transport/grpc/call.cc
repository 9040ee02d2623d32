#include "api/transport/grpc/call.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <array>
#include <boost/endian/conversion.hpp>

#include "api/transport/grpc/connection.h"
#include "base/text.h"
#include "broker/model.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kMostHeaderBytes = size_t{16} << 10;
// HTTP/2's initial flow-control window for a stream.
constexpr size_t kUsualWindow = 65535;
// The most that a stream's window is opened by at once.
constexpr size_t kLargestWindow = size_t{8} << 20;

using Fields = absl::InlinedVector<nghttp2_nv, 6>;

nghttp2_nv Field(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {
      .name = bytes(name), .value = bytes(value), .namelen = name.size(), .valuelen = value.size()};
}

void AddFields(Fields& fields, const Headers& headers) {
  for (const auto& [name, value] : headers) {
    fields.push_back(Field(name, value));
  }
}

// Whether gRPC adds this header to every call, rather than the client's code.
bool IsRoutineHeader(std::string_view name) {
  constexpr auto kRoutine = std::to_array<std::string_view>(
      {"user-agent", "content-type", "content-length", "te", "host", "grpc-accept-encoding"});
  return name.starts_with(':') || std::ranges::count(kRoutine, name) > 0;
}

// Returns true if the stream may proceed. Otherwise it adds the stream to the queue.
bool TakeTurn(std::set<StreamId>& line, StreamId stream, bool has_room) {
  if (has_room && (line.empty() || stream <= *line.begin())) {
    line.erase(stream);
    return true;
  }
  line.insert(stream);
  return false;
}

}  // namespace

GrpcCall::GrpcCall(GrpcConnection& connection, StreamId stream)
    : Call(connection), connection_(connection), stream_(stream) {}

void GrpcCall::NoteHeader(std::string_view name, std::string_view value) {
  // HTTP/2 counts this many extra bytes for each header.
  constexpr size_t kOverhead = 32;
  header_bytes_ += name.size() + value.size() + kOverhead;
  if (header_bytes_ > kMostHeaderBytes) {
    return;
  }
  if (name == ":path") {
    path_ = value;
  } else if (!IsRoutineHeader(name)) {
    headers_.emplace_back(name, value);
  }
}

std::optional<std::string_view> GrpcCall::Header(std::string_view name) const {
  const auto header = std::ranges::find(headers_, name, &Headers::value_type::first);
  return header == headers_.end() ? std::nullopt : std::optional<std::string_view>(header->second);
}

Headers GrpcCall::OwnHeaders() const {
  Headers own;
  for (const auto& [name, value] : headers_) {
    if (std::optional<std::string> plain = ValueToSendOn(name, value)) {
      own.emplace_back(name, std::move(*plain));
    }
  }
  return own;
}

void GrpcCall::NoteClosed() {
  DiscardInput();
  outbox_ = {};
  closed_ = true;
}

void GrpcCall::DiscardInput() {
  inbox_.Clear();
  message_.reset();
  GiveBackRoom();
}

void GrpcCall::Advance() {
  using namespace std::chrono_literals;
  if (closed_) {
    // A client's deadline arrives as a cancellation, at about the time when ours expires.
    const bool is_due = deadline_ && *deadline_ - connection_.loop.Now() < 20ms;
    Abandon(is_due ? Abandonment::kTimedOut : Abandonment::kCancelled);
    return;
  }
  if (!std::exchange(begun_, true)) {
    delivering_ = true;
    Begin();
  }
  Deliver();
}

void GrpcCall::Begin() {
  if (header_bytes_ > kMostHeaderBytes) {
    Refuse(MakeError(v1::REASON_LIMIT_EXCEEDED, "a call's headers may take {}",
                     FormatBytes(kMostHeaderBytes)));
    return;
  }
  if (const auto timeout_us = ParseTimeoutMicros(Header("grpc-timeout").value_or(""))) {
    deadline_ = connection_.loop.Now() + DurationFromMicros(*timeout_us);
    ExpireAfter(std::max<uint64_t>(*timeout_us, 1));
  }
  connection_.serve_(Self());
}

void GrpcCall::Receive(Function<void(std::optional<std::string>)> received) {
  if (IsOver()) {
    return;
  }
  received_ = std::move(received);
  if (!delivering_) {
    connection_.loop.Soon([self = Self()] { self->Deliver(); });
  }
}

void GrpcCall::Deliver() {
  delivering_ = true;
  while (received_ != nullptr && !closed_ && (message_ || AssembleMessage()) &&
         TakeTurn(connection_.awaiting_delivery_, stream_,
                  !connection_.MustWait(limits_.held_bytes))) {
    GiveBackRoom();
    std::exchange(received_, nullptr)(std::exchange(message_, std::nullopt));
  }
  delivering_ = false;
}

// The client gets flow-control window only while a handler is waiting for its next message.
bool GrpcCall::AssembleMessage() {
  const std::optional<Inbox::Prefix> prefix = inbox_.Next();
  if (prefix && prefix->length > limits_.message_bytes) {
    Refuse(TooLarge(prefix->length, limits_.message_bytes));
    return false;
  }
  if (prefix && !FindRoomFor(*prefix)) {
    return false;
  }
  const size_t missing = prefix ? inbox_.Missing() : 0;
  if (prefix && missing == 0) {
    if (prefix->compressed) {
      DecompressOnWorker(inbox_.Take());
    } else {
      message_ = inbox_.Take();
    }
  } else if (!input_ended_) {
    const int32_t left =
        nghttp2_session_get_stream_local_window_size(connection_.session_, stream_);
    connection_.TopUp(stream_, left, std::min(kUsualWindow + missing, kLargestWindow));
  } else if (!inbox_.IsEmpty()) {
    Refuse(MakeError(v1::REASON_INVALID_REQUEST, "the call ends in the middle of a message"));
  } else {
    std::exchange(received_, nullptr)(std::nullopt);
  }
  return message_.has_value();
}

// Reserves memory for a large message before it arrives.
bool GrpcCall::FindRoomFor(const Inbox::Prefix& prefix) {
  constexpr uint64_t kBestCompression = 1032;
  if (room_ || (!prefix.compressed && prefix.length <= kUsualWindow)) {
    return true;
  }
  const uint64_t needed =
      std::min(prefix.length * (prefix.compressed ? kBestCompression : 1), limits_.message_bytes);
  const uint64_t used = connection_.arriving_.Used();
  if (TakeTurn(connection_.awaiting_room_, stream_,
               used == 0 || used + needed <= kMaxRequestBytes)) {
    room_.emplace(connection_.arriving_, needed);
    inbox_.MakeRoom();
  }
  return room_.has_value();
}

void GrpcCall::GiveBackRoom() {
  room_.reset();
  if (!connection_.awaiting_room_.empty() || !connection_.awaiting_delivery_.empty()) {
    connection_.awaiting_room_.erase(stream_);
    connection_.awaiting_delivery_.erase(stream_);
    connection_.ProceedSoon();
  }
}

void GrpcCall::DecompressOnWorker(std::string compressed) {
  auto decompress = [encoding = std::string(Header("grpc-encoding").value_or("")),
                     compressed = std::move(compressed), most = limits_.message_bytes] {
    return Decompress(encoding, compressed, most);
  };
  // A worker cannot be stopped, so keep the charge even if the stream closes meanwhile.
  auto deliver = [this, alive = Self(), room = std::exchange(room_, std::nullopt),
                  received = std::exchange(received_, nullptr)](Result<std::string> plain) mutable {
    if (!plain) {
      Refuse(std::move(plain.error()));
    } else if (!IsOver() && !closed_) {
      message_ = std::move(*plain);
      room_ = std::move(room);
      received_ = std::move(received);
      Deliver();
    }
    room.reset();
    connection_.Proceed();
  };
  connection_.loop.Offload(std::move(decompress), std::move(deliver));
}

void GrpcCall::FinishWith(const GrpcStatus& status) {
  if (End()) {
    InOrder([this, status] { WriteTrailers(TrailersFor(status)); });
  }
}

void GrpcCall::Refuse(Error error) {
  Abandon(Abandonment::kCancelled, Settled(std::move(error)));
}

std::string GrpcCall::PrefixFor(size_t size) const {
  std::string bytes(Inbox::kGrpc, '\0');
  boost::endian::store_big_u32(reinterpret_cast<uint8_t*>(&bytes[1]), size);
  return bytes;
}

void GrpcCall::Write(Outgoing response, bool is_last) {
  const size_t size = response.bytes.size();
  if (!closed_) {
    outbox_.Append(std::move(response));
  }
  if (is_last) {
    // The call lives until its client has read this.
    Hold(size);
    WriteEnd(nullptr);
  } else {
    Transmit();
  }
}

void GrpcCall::WriteEnd(const Error* error) {
  WriteTrailers(error != nullptr ? TrailersFor(*error) : TrailersFor(GrpcStatus()));
}

void GrpcCall::WriteTrailers(Headers trailers) {
  DiscardInput();
  if (received_ != nullptr) {
    // This callback may own the handler that is running now, so destroy it later.
    connection_.loop.Soon([unused = std::exchange(received_, nullptr)] {});
  }
  trailers_ = std::move(trailers);
  Transmit();
}

void GrpcCall::Transmit() {
  if (closed_) {
    return;
  }
  if (std::exchange(responding_, true)) {
    nghttp2_session_resume_data(connection_.session_, stream_);
  } else {
    const auto fill = [](nghttp2_session*, StreamId, uint8_t* room, size_t size, uint32_t* flags,
                         nghttp2_data_source* source, void*) {
      return static_cast<GrpcCall*>(source->ptr)->Fill(reinterpret_cast<char*>(room), size, *flags);
    };
    const nghttp2_data_provider body = {.source = {.ptr = this}, .read_callback = fill};
    const bool has_body = outbox_.Size() > 0;
    Fields fields = {Field(":status", "200"), Field("content-type", "application/grpc")};
    if (!has_body) {
      AddFields(fields, *trailers_);
    }
    nghttp2_submit_response(connection_.session_, stream_, fields.data(), fields.size(),
                            has_body ? &body : nullptr);
  }
  connection_.Flush();
}

ssize_t GrpcCall::Fill(char* room, size_t size, uint32_t& flags) {
  size_t filled = 0;
  while (outbox_.Size() > 0 && filled < size) {
    const size_t copied = outbox_.Front().copy(room + filled, size - filled);
    outbox_.Drop(connection_.loop, copied);
    filled += copied;
  }
  if (outbox_.Size() == 0 && trailers_) {
    flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
    Fields fields;
    AddFields(fields, *trailers_);
    nghttp2_submit_trailer(connection_.session_, stream_, fields.data(), fields.size());
  } else if (filled == 0) {
    return NGHTTP2_ERR_DEFERRED;
  }
  return static_cast<ssize_t>(filled);
}

}  // namespace tensorlease::daemon
