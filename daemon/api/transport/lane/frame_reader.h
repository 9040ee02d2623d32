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
  // That of the next frame, once it has come.
  std::optional<uint32_t> ReadLength();

  Inbox inbox_;
  // Set once it has been taken off the inbox.
  std::optional<uint32_t> length_;
  // What has yet to come of a frame that is too large to keep.
  uint64_t to_skip_ = 0;
};

Result<v1::Frame> ParseFrame(std::string_view bytes);

// With its length.
std::string EncodeFrame(const v1::Frame& frame);
// The same for a frame with a reply, but without the reply's own bytes, which follow.
std::string EncodeReplyHeader(uint64_t call, size_t reply_size);

}  // namespace tensorlease::daemon
