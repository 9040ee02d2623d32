#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <stdexcept>

#include "by_hand.h"
#include "contender.h"

namespace bench {
namespace {

std::string SliceJson(const KeptRegion& region, size_t offset, size_t size) {
  return R"("parameters":{"shared_memory_region":")" + region.name +
         R"(","shared_memory_byte_size":)" + std::to_string(size) +
         (offset == 0 ? "" : R"(,"shared_memory_offset":)" + std::to_string(offset)) + "}";
}

std::string InferJson(const KeptRegion& region, size_t size) {
  return R"({"inputs":[{"name":"DATA","datatype":"UINT8","shape":[)" + std::to_string(size) + "]," +
         SliceJson(region, 0, size) + R"(}],"outputs":[{"name":"SUM",)" +
         SliceJson(region, region.answer_offset, sizeof(int64_t)) + "}]}";
}

Request OverHttp(int socket, const Addresses& addresses, size_t size) {
  const auto connection = std::make_shared<HttpConnection>(socket);
  const auto region = std::make_shared<KeptRegion>(addresses.triton_http, size);
  const std::string request = Post("models/probe/infer", InferJson(*region, size));
  return [connection, region, request](uint8_t value) {
    region->mapping.Fill(value);
    if (!connection->Exchange(request)) {
      throw std::runtime_error("Triton refused an HTTP request");
    }
    return region->mapping.Answer();
  };
}

// Passes what comes from either socket to the other, until one is closed.
void Relay(int client, int triton) {
  const int epoll = epoll_create1(0);
  for (const int socket : {client, triton}) {
    epoll_event wanted = {.events = EPOLLIN, .data = {.fd = socket}};
    epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &wanted);
  }
  std::array<char, 4096> bytes{};
  for (epoll_event ready{}; epoll_wait(epoll, &ready, 1, -1) == 1;) {
    const int from = ready.data.fd;
    const ssize_t size = recv(from, bytes.data(), bytes.size(), 0);
    if (size <= 0 || send(from == client ? triton : client, bytes.data(), size, 0) != size) {
      return;
    }
  }
}

}  // namespace

Request BareHttp(const Addresses& addresses, size_t size) {
  return OverHttp(Dial(addresses.triton_http), addresses, size);
}

Request BareRelay(const Addresses& addresses, size_t size) {
  wait(nullptr);  // For the relay of the last size, if there was one.
  std::array<int, 2> ends{};
  Checked(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "socketpair");
  const auto [ours, relays] = ends;
  if (Checked(fork(), "fork") == 0) {
    close(ours);
    Relay(relays, Dial(addresses.triton_http));
    _exit(0);
  }
  close(relays);
  return OverHttp(ours, addresses, size);
}

}  // namespace bench
