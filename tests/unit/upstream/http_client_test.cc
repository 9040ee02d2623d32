#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "upstream/http/client.h"

namespace tensorlease::daemon {
namespace {

constexpr const char* kRequest = "GET / HTTP/1.1\r\n\r\n";

std::unique_ptr<Watch> AnswerEachWith(Loop& loop, const Fd& peer, int status) {
  return loop.WatchDescriptor(peer.Get(), [&peer, status](Watch::Events) {
    if (ReceiveSome(peer)) {
      SendSome(peer, fmt::format("HTTP/1.1 {} X\r\nContent-Length: 0\r\n\r\n", status));
    }
  });
}

TEST(HttpClient, SendsNoRequestWhereItsGreetingWasRefused) {
  Endpoint endpoint = Resolve("127.0.0.1:0").value().front();
  auto* address = reinterpret_cast<sockaddr*>(&endpoint.address);
  const Fd port(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ASSERT_EQ(bind(port.Get(), address, endpoint.length), 0);
  ASSERT_EQ(getsockname(port.Get(), address, &endpoint.length), 0);
  ASSERT_EQ(listen(port.Get(), 2), 0);
  Loop loop;
  HttpClient client(loop);
  client.SetEndpoint(endpoint, kRequest);
  std::vector<unsigned> statuses;
  const auto note = [&](const HttpResult& reply) {
    statuses.push_back(reply ? reply->status : 0);
    loop.Stop();
  };
  client.Send(kRequest, note);
  const Fd refusing(accept4(port.Get(), nullptr, nullptr, SOCK_CLOEXEC));
  client.Send(kRequest, note);
  const Fd accepting(accept4(port.Get(), nullptr, nullptr, SOCK_CLOEXEC));

  const auto refuses = AnswerEachWith(loop, refusing, 400);
  loop.Run();
  const auto accepts = AnswerEachWith(loop, accepting, 200);
  loop.Run();

  EXPECT_EQ(statuses, std::vector<unsigned>({0, 200}));
}

}  // namespace
}  // namespace tensorlease::daemon
