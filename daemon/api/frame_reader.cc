#include "api/frame_reader.h"

#include <cstring>

#include "api/router.h"

namespace tensorlease::daemon {
namespace {

using Length = uint32_t;

// A frame is its request and little else.
constexpr uint64_t kMaxFrameBytes = kMaxRequestBytes + kMaxNameBytes;

}  // namespace

void FrameReader::Append(std::string_view bytes) {
  const size_t skipped = std::min<uint64_t>(to_skip_, bytes.size());
  to_skip_ -= skipped;
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_ += bytes.substr(skipped);
}

std::optional<Result<v1::Frame>> FrameReader::Next() {
  std::string_view unread = std::string_view(buffer_).substr(consumed_);
  Length length = 0;
  if (unread.size() < sizeof length) {
    return std::nullopt;
  }
  std::memcpy(&length, unread.data(), sizeof length);
  unread.remove_prefix(sizeof length);

  if (length > kMaxFrameBytes) {
    const size_t present = std::min<size_t>(length, unread.size());
    to_skip_ = length - present;
    Consume(sizeof length + present);
    return Failure(TooLarge(length));
  }
  if (unread.size() < length) {
    return std::nullopt;
  }
  v1::Frame frame;
  const bool parsed = frame.ParseFromArray(unread.data(), static_cast<int>(length));
  Consume(sizeof length + length);
  if (!parsed) {
    return Fail(v1::REASON_INVALID_REQUEST, "these {} bytes are not a valid Frame", length);
  }
  return frame;
}

void FrameReader::Consume(size_t count) {
  // An idle connection must not keep the room that its largest frame needed.
  constexpr size_t kMostKeptBytes = size_t{64} << 10;
  consumed_ += count;
  if (consumed_ == buffer_.size() && buffer_.capacity() > kMostKeptBytes) {
    std::string().swap(buffer_);
    consumed_ = 0;
  }
}

void AppendFrame(const v1::Frame& frame, std::string& bytes) {
  const auto length = static_cast<Length>(frame.ByteSizeLong());
  bytes.append(reinterpret_cast<const char*>(&length), sizeof length);
  frame.AppendToString(&bytes);
}

}  // namespace tensorlease::daemon
