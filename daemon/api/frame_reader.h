#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/result.h"
#include "tensorlease/v1/lane.pb.h"

namespace tensorlease::daemon {

// Cuts the lane's stream of bytes into frames. A bad frame is an error, and is then skipped.
class FrameReader {
 public:
  void Append(std::string_view bytes);

  // Nothing until more bytes have come.
  std::optional<Result<v1::Frame>> Next();

 private:
  void Consume(size_t count);

  std::string buffer_;
  size_t consumed_ = 0;
  // What has yet to come of a frame that is too large to keep.
  uint64_t to_skip_ = 0;
};

// Adds a frame, with its length, to `bytes`.
void AppendFrame(const v1::Frame& frame, std::string& bytes);

}  // namespace tensorlease::daemon
