#include <gtest/gtest.h>

#include "api/transport/lane/frame_reader.h"

namespace tensorlease::daemon {
namespace {

TEST(FrameReader, FramesComeWholeHoweverTheirBytesArrive) {
  std::string bytes;
  for (uint64_t call = 1; call <= 3; ++call) {
    v1::Frame frame;
    frame.set_call(call);
    frame.set_request(std::string(call * 50, 'x'));
    bytes += EncodeFrame(frame);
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

TEST(FrameReader, ALargeFrameIsTakenWholeAndLeavesItsNeighbours) {
  v1::Frame small;
  small.set_call(1);
  v1::Frame large;
  large.set_request(std::string(kLargeMessageBytes, 'x'));
  std::string bytes;
  for (const v1::Frame* frame : {&small, &large, &small}) {
    bytes += EncodeFrame(*frame);
  }
  FrameReader reader;
  reader.Append(std::string_view(bytes).substr(0, 100));
  EXPECT_EQ(reader.TakeLarge(), std::nullopt);
  EXPECT_EQ(reader.Next().value()->call(), 1);
  EXPECT_EQ(reader.TakeLarge(), std::nullopt);
  reader.Append(std::string_view(bytes).substr(100));
  EXPECT_EQ(reader.TakeLarge(), large.SerializeAsString());
  EXPECT_EQ(reader.Next().value()->call(), 1);
  EXPECT_FALSE(reader.Next());
}

TEST(FrameReader, AReplyIsWrittenAsProtobufWouldWriteItsFrame) {
  for (const size_t size : {0, 1, 125, 126, 20'000}) {
    v1::ReadResponse reply;
    reply.set_data(std::string(size, 'x'));
    v1::Frame frame;
    frame.set_call(~uint64_t{0} >> (size % 64));
    frame.set_reply(reply.SerializeAsString());
    std::string expected = "before";
    std::string written = "before";
    expected += EncodeFrame(frame);
    written += EncodeReplyHeader(frame.call(), reply.ByteSizeLong()) + reply.SerializeAsString();
    EXPECT_EQ(written, expected);
  }
}

}  // namespace
}  // namespace tensorlease::daemon
