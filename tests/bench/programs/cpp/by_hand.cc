#include "by_hand.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace bench {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

bool IsWhole(std::string_view reply) {
  constexpr std::string_view kLength = "Content-Length: ";
  constexpr std::string_view kBlankLine = "\r\n\r\n";
  const size_t head = reply.find(kBlankLine);
  if (head == std::string_view::npos) {
    return false;
  }
  size_t body = 0;
  if (const size_t field = reply.find(kLength); field < head) {
    std::from_chars(&reply[field + kLength.size()], &reply[head], body);
  }
  return reply.size() >= head + kBlankLine.size() + body;
}

std::string PathOf(const std::string& name) {
  return "/dev/shm/" + name;
}

// One that has this much free room after it.
void* HugePageBoundary(size_t length) {
  size_t room = length + kHugePage;
  void* address = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Checked(address == MAP_FAILED ? -1 : 0, "mmap");
  munmap(address, room);
  return std::align(kHugePage, length, address, room);
}

std::string CreateFile(const std::string& name, size_t size) {
  const std::string path = PathOf(name);
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  Checked(file, "open");
  Checked(ftruncate(file, static_cast<off_t>(size)), "ftruncate");
  close(file);
  return path;
}

}  // namespace

int64_t Checked(int64_t result, const char* what) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), what);
  }
  return result;
}

int Dial(const std::string& address) {
  const sockaddr_in server = {.sin_family = AF_INET,
                              .sin_port = htons(std::stoi(address.substr(address.find(':') + 1))),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int connection = socket(AF_INET, SOCK_STREAM, 0);
  const int on = 1;
  Checked(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  Checked(connect(connection, reinterpret_cast<const sockaddr*>(&server), sizeof server),
          "connect");
  return connection;
}

std::string Post(const std::string& path, const std::string& body) {
  return "POST /v2/" + path +
         " HTTP/1.1\r\nHost: localhost\r\nContent-Length: " + std::to_string(body.size()) +
         "\r\n\r\n" + body;
}

HttpConnection::~HttpConnection() {
  close(socket_);
}

bool HttpConnection::Exchange(std::string_view request) {
  Checked(send(socket_, request.data(), request.size(), MSG_NOSIGNAL), "send");
  std::string_view reply;
  while (!IsWhole(reply)) {
    // On a Unix socket, a thread that slept in recv would also wake when its request is read.
    pollfd watched = {.fd = socket_, .events = POLLIN};
    Checked(poll(&watched, 1, -1), "poll");
    const ssize_t size = recv(socket_, &reply_.at(reply.size()), reply_.size() - reply.size(), 0);
    if (Checked(size, "recv") == 0) {
      throw std::runtime_error("the HTTP connection was closed");
    }
    reply = {reply_.data(), reply.size() + size};
  }
  return reply.starts_with("HTTP/1.1 200");
}

Mapping::Mapping(const std::string& path, size_t size, size_t answer_offset)
    : size_(size), answer_offset_(answer_offset) {
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  Checked(file, "open");
  const size_t length = answer_offset + sizeof(int64_t);
  void* address = mmap(HugePageBoundary(length), length, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_POPULATE, file, 0);
  Checked(address == MAP_FAILED ? -1 : 0, "mmap");
  close(file);
  // The same pages as a lease has, where the kernel gives them.
  constexpr int kCollapse = 25;
  madvise(address, length, kCollapse);
  madvise(address, length, MADV_POPULATE_WRITE);
  bytes_ = static_cast<char*>(address);
}

Mapping::~Mapping() {
  munmap(bytes_, answer_offset_ + sizeof(int64_t));
}

void Mapping::Fill(uint8_t value) const {
  std::memset(bytes_, value, size_);
}

int64_t Mapping::Answer() const {
  int64_t answer = 0;
  std::memcpy(&answer, bytes_ + answer_offset_, sizeof answer);
  return answer;
}

KeptRegion::KeptRegion(const std::string& triton_http, size_t size)
    : name("bench-" + std::to_string(getpid()) + "-cpp"),
      answer_offset((size + kAlignment - 1) / kAlignment * kAlignment),
      mapping(CreateFile(name, answer_offset + sizeof(int64_t)), size, answer_offset),
      control_(Dial(triton_http)),
      unregister_(Post("systemsharedmemory/region/" + name + "/unregister", "")),
      path_(PathOf(name)) {
  const std::string body = R"({"key":"/)" + name + R"(","offset":0,"byte_size":)" +
                           std::to_string(answer_offset + sizeof(int64_t)) + "}";
  if (!control_.Exchange(Post("systemsharedmemory/region/" + name + "/register", body))) {
    unlink(path_.c_str());
    throw std::runtime_error("Triton refused the region " + name);
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): without Triton, the program may as well end here.
KeptRegion::~KeptRegion() {
  unlink(path_.c_str());
  // Triton lets go of a region just after it has replied.
  while (!control_.Exchange(unregister_)) {
  }
}

}  // namespace bench
