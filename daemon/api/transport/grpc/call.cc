#include "api/transport/grpc/call.h"

#include <algorithm>

#include "api/transport/grpc/connection.h"
#include "api/transport/router.h"
#include "base/text.h"
#include "broker/model.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kMostHeaderBytes = size_t{16} << 10;
// HTTP/2's initial flow-control window for a stream.
constexpr size_t kUsualWindow = 65535;

}  // namespace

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
  parts_.clear();
  connection_ = nullptr;
}

void GrpcCall::DiscardInput() {
  inbox_.Drop(inbox_.Unread().size());
  message_.reset();
  GiveBackRoom();
}

void GrpcCall::Advance(const Server& serve) {
  using namespace std::chrono_literals;
  if (connection_ == nullptr) {
    // A client's deadline arrives as a cancellation, at about the time when ours expires.
    const bool is_due = deadline_ && *deadline_ - scheduler_.Now() < 20ms;
    Abandon(is_due ? Abandonment::kTimedOut : Abandonment::kCancelled);
    return;
  }
  if (!std::exchange(begun_, true)) {
    delivering_ = true;
    Begin(serve);
  }
  Deliver();
}

void GrpcCall::Begin(const Server& serve) {
  if (header_bytes_ > kMostHeaderBytes) {
    Refuse(MakeError(v1::REASON_LIMIT_EXCEEDED, "a call's headers may take {}",
                     FormatBytes(kMostHeaderBytes)));
    return;
  }
  if (const auto timeout_us = ParseTimeoutMicros(Header("grpc-timeout").value_or(""))) {
    deadline_ = scheduler_.Now() + DurationFromMicros(*timeout_us);
    ExpireAfter(std::max<uint64_t>(*timeout_us, 1));
  }
  serve(Self());
}

void GrpcCall::Receive(Function<void(std::optional<std::string>)> received) {
  if (IsOver()) {
    return;
  }
  received_ = std::move(received);
  if (!delivering_) {
    scheduler_.Soon([self = Self()] { self->Deliver(); });
  }
}

void GrpcCall::Deliver() {
  delivering_ = true;
  while (received_ != nullptr && connection_ != nullptr && (message_ || AssembleMessage()) &&
         connection_->MayDeliver(stream_, limits_.held_bytes)) {
    GiveBackRoom();
    std::exchange(received_, nullptr)(std::exchange(message_, std::nullopt));
  }
  delivering_ = false;
}

// The client gets flow-control window only while a handler is waiting for its next message.
bool GrpcCall::AssembleMessage() {
  if (!prefix_ && (prefix_ = MessagePrefix::Read(inbox_.Unread()))) {
    inbox_.Drop(MessagePrefix::kBytes);
  }
  if (prefix_ && prefix_->length > limits_.message_bytes) {
    Refuse(TooLarge(prefix_->length, limits_.message_bytes));
    return false;
  }
  if (prefix_ && !FindRoomFor(*prefix_)) {
    return false;
  }
  const size_t present = inbox_.Unread().size();
  if (prefix_ && prefix_->length <= present) {
    const auto [compressed, length] = *std::exchange(prefix_, std::nullopt);
    if (compressed) {
      DecompressOnWorker(inbox_.Take(length));
    } else {
      message_ = inbox_.Take(length);
    }
  } else if (!input_ended_) {
    connection_->Allow(stream_, kUsualWindow + (prefix_ ? prefix_->length - present : 0));
  } else if (prefix_ || present > 0) {
    Refuse(MakeError(v1::REASON_INVALID_REQUEST, "the call ends in the middle of a message"));
  } else {
    std::exchange(received_, nullptr)(std::nullopt);
  }
  return message_.has_value();
}

bool GrpcCall::FindRoomFor(const MessagePrefix& prefix) {
  constexpr uint64_t kBestCompression = 1032;
  if (room_ || (!prefix.compressed && prefix.length <= kUsualWindow)) {
    return true;
  }
  const uint64_t needed = prefix.length * (prefix.compressed ? kBestCompression : 1);
  room_ = connection_->TakeRoom(stream_, std::min(needed, limits_.message_bytes));
  if (room_) {
    inbox_.MakeRoomFor(prefix.length);
  }
  return room_.has_value();
}

void GrpcCall::GiveBackRoom() {
  room_.reset();
  if (connection_ != nullptr) {
    connection_->LeaveLines(stream_);
  }
}

void GrpcCall::DecompressOnWorker(std::string compressed) {
  auto decompress = [encoding = std::string(Header("grpc-encoding").value_or("")),
                     compressed = std::move(compressed), most = limits_.message_bytes] {
    return Decompress(encoding, compressed, most);
  };
  // A worker cannot be stopped, so keep the charge even if the stream closes meanwhile. The charge
  // is on the connection's account, so keep the connection alive too.
  auto deliver = [self = Self(), connection = connection_->shared_from_this(),
                  room = std::exchange(room_, std::nullopt),
                  received = std::exchange(received_, nullptr)](Result<std::string> plain) mutable {
    if (!plain) {
      self->Refuse(std::move(plain.error()));
    } else if (!self->IsOver() && self->connection_ != nullptr) {
      self->message_ = std::move(*plain);
      self->room_ = std::move(room);
      self->received_ = std::move(received);
      self->Deliver();
    }
    room.reset();
    connection->Proceed();
  };
  scheduler_.Offload(std::move(decompress), std::move(deliver));
}

void GrpcCall::FinishWith(const GrpcStatus& status) {
  if (End()) {
    InOrder([this, status] { WriteTrailers(TrailersFor(status)); });
  }
}

void GrpcCall::Refuse(Error error) {
  Abandon(Abandonment::kCancelled, Settled(std::move(error)));
}

void GrpcCall::WriteResponse(EncodedResponse response) {
  // The call lives until its client has read this.
  Hold(response.bytes.size());
  if (connection_ != nullptr) {
    parts_.push_back({EncodeMessagePrefix(response.bytes.size()), std::move(response)});
  }
  WriteEnd();
}

void GrpcCall::WritePart(EncodedResponse response, Task taken) {
  if (connection_ != nullptr) {
    parts_.push_back({.prefix = EncodeMessagePrefix(response.bytes.size()),
                      .response = std::move(response),
                      .taken = std::move(taken)});
    Transmit();
  }
}

void GrpcCall::WriteTrailers(Headers trailers) {
  DiscardInput();
  if (received_ != nullptr) {
    // This callback may own the handler that is running now, so destroy it later.
    scheduler_.Soon([unused = std::exchange(received_, nullptr)] {});
  }
  if (connection_ != nullptr) {
    trailers_ = std::move(trailers);
    Transmit();
  }
}

void GrpcCall::Transmit() {
  if (std::exchange(responding_, true)) {
    connection_->Resume(stream_);
  } else {
    connection_->Respond(stream_, DueTrailers());
  }
}

size_t GrpcCall::Fill(std::span<char> room) {
  size_t filled = 0;
  while (!parts_.empty() && filled < room.size()) {
    Part& part = parts_.front();
    std::string& bytes = part.response.bytes;
    const size_t of_prefix = part.prefix.copy(room.data() + filled, room.size() - filled);
    part.prefix.erase(0, of_prefix);
    filled += of_prefix;
    const size_t copied = bytes.copy(room.data() + filled, room.size() - filled, part.sent);
    filled += copied;
    part.sent += copied;
    if (part.prefix.empty() && part.sent == bytes.size()) {
      scheduler_.Discard(part.sent, std::move(bytes));
      if (part.taken != nullptr) {
        scheduler_.Soon(std::move(part.taken));
      }
      parts_.pop_front();
    }
  }
  return filled;
}

}  // namespace tensorlease::daemon
