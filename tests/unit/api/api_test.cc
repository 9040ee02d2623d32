#include <gtest/gtest.h>
#include <sys/socket.h>

#include "api/descriptor_numbers.h"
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

TEST(DescriptorNumbers, ALateCallIsNeverTakenForTheNextConnections) {
  const Fd socket(::socket(AF_UNIX, SOCK_STREAM, 0));
  const auto peer = [](uint32_t uid) { return Peer{.caller = {.uid = uid}}; };
  DescriptorNumbers numbers;
  TimePoint now;
  const int first = numbers.Assign(socket, peer(1), now).Get();

  // However long the connection had lasted, its number rests from when it is found closed.
  now += 5 * DescriptorNumbers::kRest;
  const Fd second = numbers.Assign(socket, peer(2), now);
  EXPECT_NE(second.Get(), first);
  EXPECT_EQ(numbers.Find(first), nullptr);
  EXPECT_EQ(numbers.Find(second.Get())->caller.uid, 2);

  now += DescriptorNumbers::kRest;
  EXPECT_EQ(numbers.Assign(socket, peer(3), now).Get(), first);
  EXPECT_EQ(numbers.Find(first)->caller.uid, 3);
}

}  // namespace
}  // namespace tensorlease::daemon
