#include "api/transport/lane/frame_reader.h"

#include <google/protobuf/io/coded_stream.h>

#include <cstring>

#include "api/transport/router.h"

namespace tensorlease::daemon {
namespace {

using Length = uint32_t;

// A frame adds little to the size of its request.
constexpr uint64_t kMaxFrameBytes = kMaxRequestBytes + kMaxNameBytes;

}  // namespace

void FrameReader::Append(std::string_view bytes) {
  const size_t skipped = std::min<uint64_t>(to_skip_, bytes.size());
  to_skip_ -= skipped;
  inbox_.Append(bytes.substr(skipped));
}

std::optional<Length> FrameReader::ReadLength() {
  if (!length_ && inbox_.Unread().size() >= sizeof(Length)) {
    std::memcpy(&length_.emplace(), inbox_.Unread().data(), sizeof(Length));
    inbox_.Drop(sizeof(Length));
    inbox_.MakeRoomFor(*length_ <= kMaxFrameBytes ? *length_ : 0);
  }
  return length_;
}

std::optional<std::string> FrameReader::TakeLarge() {
  const Length length = ReadLength().value_or(0);
  if (length <= kLargeMessageBytes || length > kMaxFrameBytes || length > inbox_.Unread().size()) {
    return std::nullopt;
  }
  length_.reset();
  return inbox_.Take(length);
}

std::optional<Result<v1::Frame>> FrameReader::Next() {
  const std::optional<Length> announced = ReadLength();
  if (!announced || (*announced <= kMaxFrameBytes && *announced > inbox_.Unread().size())) {
    return std::nullopt;
  }
  const Length length = *announced;
  length_.reset();
  const std::string_view present = inbox_.Unread().substr(0, length);
  to_skip_ = length - present.size();
  Result<v1::Frame> frame =
      length > kMaxFrameBytes ? Failure(TooLarge(length)) : ParseFrame(present);
  inbox_.Drop(present.size());
  return frame;
}

Result<v1::Frame> ParseFrame(std::string_view bytes) {
  v1::Frame frame;
  if (!frame.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Fail(v1::REASON_INVALID_REQUEST, "these {} bytes are not a valid Frame", bytes.size());
  }
  return frame;
}

std::string EncodeFrame(const v1::Frame& frame) {
  const auto length = static_cast<Length>(frame.ByteSizeLong());
  std::string bytes(reinterpret_cast<const char*>(&length), sizeof length);
  frame.AppendToString(&bytes);
  return bytes;
}

std::string EncodeReplyHeader(uint64_t call, size_t reply_size) {
  using Coder = google::protobuf::io::CodedOutputStream;
  // A protobuf tag is the field's number and its wire type: 0 for a varint, 2 for bytes.
  constexpr uint8_t kCallTag = (v1::Frame::kCallFieldNumber << 3) | 0;
  constexpr uint8_t kReplyTag = (v1::Frame::kReplyFieldNumber << 3) | 2;
  const size_t length = sizeof kCallTag + Coder::VarintSize64(call) + sizeof kReplyTag +
                        Coder::VarintSize64(reply_size) + reply_size;
  std::string bytes(sizeof(Length) + length - reply_size, '\0');
  auto* next = reinterpret_cast<uint8_t*>(bytes.data());
  next = Coder::WriteLittleEndian32ToArray(length, next);
  next = Coder::WriteVarint64ToArray(call, Coder::WriteTagToArray(kCallTag, next));
  Coder::WriteVarint64ToArray(reply_size, Coder::WriteTagToArray(kReplyTag, next));
  return bytes;
}

}  // namespace tensorlease::daemon
