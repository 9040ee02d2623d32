#include <gtest/gtest.h>

#include "api/transport/lane.h"

namespace tensorlease::daemon {
namespace {

TEST(Lane, FramesComeWholeHoweverTheirBytesArrive) {
  std::string bytes;
  for (uint64_t call = 1; call <= 3; ++call) {
    v1::Frame frame;
    frame.set_call(call);
    frame.set_request(std::string(call * 50, 'x'));
    bytes += EncodeFrame(frame);
  }
  for (size_t piece = 1; piece <= bytes.size(); ++piece) {
    Inbox inbox(Inbox::kLane);
    std::vector<size_t> sizes;
    for (size_t start = 0; start < bytes.size(); start += piece) {
      inbox.Append(std::string_view(bytes).substr(start, piece));
      while (inbox.Next() && inbox.Missing() == 0) {
        sizes.push_back(ParseFrame(inbox.Take())->request().size());
      }
    }
    ASSERT_EQ(sizes, (std::vector<size_t>{50, 100, 150})) << "in pieces of " << piece;
  }
}

TEST(Lane, ALargeFrameIsTakenWholeAndLeavesItsNeighbours) {
  v1::Frame small;
  small.set_call(1);
  v1::Frame large;
  large.set_request(std::string(kLargeMessageBytes, 'x'));
  std::string bytes;
  for (const v1::Frame* frame : {&small, &large, &small}) {
    bytes += EncodeFrame(*frame);
  }
  Inbox inbox(Inbox::kLane);
  inbox.Append(std::string_view(bytes).substr(0, 100));
  ASSERT_TRUE(inbox.Next());
  EXPECT_EQ(inbox.Take(), small.SerializeAsString());
  ASSERT_TRUE(inbox.Next());
  inbox.MakeRoom();
  EXPECT_GT(inbox.Missing(), 0);
  inbox.Append(std::string_view(bytes).substr(100));
  ASSERT_EQ(inbox.Missing(), 0);
  EXPECT_EQ(inbox.Take(), large.SerializeAsString());
  ASSERT_TRUE(inbox.Next());
  EXPECT_EQ(inbox.Take(), small.SerializeAsString());
  EXPECT_FALSE(inbox.Next());
}

TEST(Lane, AReplyIsWrittenAsProtobufWouldWriteItsFrame) {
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
