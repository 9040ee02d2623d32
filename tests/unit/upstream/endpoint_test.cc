#include "upstream/endpoint.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"

namespace tensorlease::daemon {
namespace {

TEST(OwnerOfAddress, IsTheUserWhoListensThere) {
  const Fd port(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(port.Get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(port.Get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
  const std::string name = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));

  EXPECT_EQ(OwnerOfAddress(name), std::nullopt);
  ASSERT_EQ(listen(port.Get(), 1), 0);
  EXPECT_EQ(OwnerOfAddress(name), geteuid());
}

}  // namespace
}  // namespace tensorlease::daemon
