#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "api/transport/inbox.h"
#include "base/result.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::daemon {

// Cuts the lane's stream of bytes into frames. A bad frame is an error, and is then skipped.
class FrameReader {
 public:
  void Append(std::string_view bytes);

  // Nothing until more bytes have come.
  std::optional<Result<v1::Frame>> Next();
  // The next frame, unparsed, if it is both whole and large.
  std::optional<std::string> TakeLarge();

 private:
  // Returns the next frame's length, once that has arrived.
  std::optional<uint32_t> ReadLength();

  Inbox inbox_;
  // The next frame's length, once it has been read from the inbox.
  std::optional<uint32_t> length_;
  // The remaining bytes of an oversized frame, which are discarded.
  uint64_t to_skip_ = 0;
};

Result<v1::Frame> ParseFrame(std::string_view bytes);

// Serialises a frame with its length prefix.
std::string EncodeFrame(const v1::Frame& frame);
// Serialises the start of a reply frame. The reply's own bytes must follow it.
std::string EncodeReplyHeader(uint64_t call, size_t reply_size);

}  // namespace tensorlease::daemon
