#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>

#include "api/transport/call.h"

namespace tensorlease::daemon {
namespace {

class SilentConnection final : public PeerConnection {
 public:
  using PeerConnection::PeerConnection;

 private:
  bool HasCalls() const override { return false; }
  bool IsFlushed() const override { return true; }
  void Take(std::optional<std::string_view> /*bytes*/) override {}
  void Advance() override {}
  void Flush() override {}
  void AbandonCalls() override {}
};

// Records the size of the data in each response, and stops the loop at the end.
class RecordedCall final : public Call {
 public:
  explicit RecordedCall(PeerConnection& from) : Call(from) {}

  std::vector<size_t> sizes;

 private:
  std::string PrefixFor(size_t /*size*/) const override { return ">"; }

  void Write(Outgoing response, bool /*is_last*/) override {
    v1::ReadResponse parsed;
    EXPECT_EQ(response.bytes.front(), '>');
    EXPECT_TRUE(parsed.ParseFromString(response.bytes.substr(1)));
    sizes.push_back(parsed.data().size());
  }

  void WriteEnd(const Error* /*error*/) override { From().loop.Stop(); }
};

TEST(Call, ResponsesKeepTheirOrderWhileWorkersSerialiseTheLargeOnes) {
  Loop loop;
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const Fd client(ends[0]);
  const auto connection = std::make_shared<SilentConnection>(loop, Fd(ends[1]), Caller());
  const auto call = std::make_shared<RecordedCall>(*connection);
  const std::vector<size_t> sizes = {1, 64 * kLargeMessageBytes, 2, kLargeMessageBytes, 3};

  for (const size_t size : sizes) {
    v1::ReadResponse response;
    response.set_data(std::string(size, 'x'));
    call->Send(std::move(response), [] {});
  }
  call->EndStream();
  loop.Run();

  EXPECT_EQ(call->sizes, sizes);
}

TEST(Inbox, ADroppedMessageIsSkippedAsItArrives) {
  using std::string_literals::operator""s;
  Inbox inbox(Inbox::kGrpc);
  inbox.Append("\0\0\0\0\4ab"s);
  EXPECT_EQ(inbox.Next().value().length, 4);

  inbox.Drop();
  inbox.Append("cd\1\0\0\0\2hi"s);

  EXPECT_TRUE(inbox.Next().value().compressed);
  EXPECT_EQ(inbox.Take(), "hi");
  EXPECT_TRUE(inbox.IsEmpty());
}

TEST(Outbox, SmallMessagesAreJoinedAndALargeOneIsNotCopied) {
  Loop loop;
  Outbox outbox;
  std::string large(kLargeMessageBytes, 'x');
  const char* const where = large.data();
  outbox.Append({.bytes = "ab"});
  outbox.Append({.bytes = "cd"});
  outbox.Append({.bytes = std::move(large)});

  outbox.Drop(loop, 1);
  EXPECT_EQ(outbox.Front(), "bcd");
  outbox.Drop(loop, 3);

  EXPECT_TRUE(outbox.Front().data() == where);
  EXPECT_EQ(outbox.Size(), kLargeMessageBytes);
}

}  // namespace
}  // namespace tensorlease::daemon
