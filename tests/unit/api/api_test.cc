#include <gtest/gtest.h>

#include "api/frame_reader.h"

namespace tensorlease::daemon {
namespace {

TEST(FrameReader, FramesComeWholeHoweverTheirBytesArrive) {
  std::string bytes;
  for (uint64_t call = 1; call <= 3; ++call) {
    v1::Frame frame;
    frame.set_call(call);
    frame.set_request(std::string(call * 50, 'x'));
    AppendFrame(frame, bytes);
  }
  for (size_t piece = 1; piece <= bytes.size(); ++piece) {
    FrameReader reader;
    std::vector<size_t> sizes;
    for (size_t start = 0; start < bytes.size(); start += piece) {
      reader.Append(std::string_view(bytes).substr(start, piece));
      while (const auto frame = reader.Next()) {
        sizes.push_back(frame->value().request().size());
      }
    }
    ASSERT_EQ(sizes, (std::vector<size_t>{50, 100, 150})) << "in pieces of " << piece;
  }
}

}  // namespace
}  // namespace tensorlease::daemon
