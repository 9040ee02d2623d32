#include "socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>

#include "messages.h"

namespace tensorlease::internal {
namespace {

using Length = std::uint32_t;

constexpr std::size_t kLargestFrame = std::size_t{64} << 20U;
constexpr std::size_t kUsualInbox = std::size_t{16} << 10U;

Error CannotConnect(const std::string& path, int error) {
  const std::string message =
      "cannot connect to the tensorlease daemon at " + Quoted(path) + ": " + ErrnoText(error);
  if (error == EACCES) {
    return Refusal(Reason::kPermissionDenied, message + ". Join the group that owns the socket.");
  }
  return Refusal(Reason::kDaemonUnavailable,
                 message + ". Start `tensorlease serve`, or set TENSORLEASE_SOCKET.");
}

int OpenSocket() {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

bool WouldBlock() {
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace

std::string Encode(const v1::Frame& frame) {
  const std::size_t size = frame.ByteSizeLong();
  if (size > kLargestFrame) {
    throw Refusal(Reason::kLimitExceeded,
                  "the request takes " + std::to_string(size) +
                      " bytes, and the limit is 64 MiB. Give large tensors room in a lease.");
  }
  const auto length = static_cast<Length>(size);
  std::string bytes(sizeof length + size, '\0');
  std::memcpy(bytes.data(), &length, sizeof length);
  frame.SerializeToArray(&bytes[sizeof length], static_cast<int>(size));
  return bytes;
}

Socket::Socket(const std::string& path) : descriptor_(OpenSocket), inbox_(kUsualInbox) {
  const std::string lane = path + ".lane";
  sockaddr_un address{.sun_family = AF_UNIX};
  if (lane.size() >= sizeof address.sun_path) {
    throw Refusal(Reason::kInvalidRequest,
                  "the path " + Quoted(path) + " is too long for a socket: the limit is 102 bytes");
  }
  lane.copy(address.sun_path, lane.size());
  if (connect(descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw CannotConnect(path, errno);
  }
}

std::optional<std::size_t> Socket::Send(std::string_view bytes) {
  const ssize_t sent = send(descriptor(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent < 0 && !WouldBlock()) {
    return std::nullopt;
  }
  return std::max<ssize_t>(sent, 0);
}

bool Socket::Receive() {
  if (begin_ > 0) {
    std::memmove(inbox_.data(), inbox_.data() + begin_, end_ - begin_);
    end_ -= std::exchange(begin_, 0);
  }
  if (end_ == inbox_.size()) {
    inbox_.resize(std::max(NextFrameSize(), end_ + kUsualInbox));
  }
  const ssize_t received = recv(descriptor(), &inbox_[end_], inbox_.size() - end_, 0);
  if (received <= 0) {
    left_unread_ = received < 0 && errno == ECONNRESET;
    return received < 0 && WouldBlock();
  }
  end_ += received;
  return true;
}

// With its length, and at least that.
std::size_t Socket::NextFrameSize() const {
  Length length = 0;
  if (end_ - begin_ >= sizeof length) {
    std::memcpy(&length, &inbox_[begin_], sizeof length);
  }
  return sizeof length + length;
}

std::optional<v1::Frame> Socket::TakeFrame() {
  const std::size_t size = NextFrameSize();
  if (end_ - begin_ < size) {
    return std::nullopt;
  }
  v1::Frame frame;
  if (!frame.ParseFromArray(&inbox_[begin_] + sizeof(Length),
                            static_cast<int>(size - sizeof(Length)))) {
    frame.Clear();
    frame.mutable_error()->set_message("it sent a malformed frame");
  }
  begin_ += size;
  if (begin_ == end_ && inbox_.size() > kUsualInbox) {
    inbox_ = std::vector<char>(kUsualInbox);
    begin_ = end_ = 0;
  }
  return frame;
}

// A thread that slept in recv instead would also be woken, for nothing, when the daemon reads.
void Socket::Await(short events, Deadline until) const {
  pollfd watched{.fd = descriptor(), .events = events};
  poll(&watched, 1, until.PollTimeout());
}

void Socket::Shutdown() {
  shutdown(descriptor(), SHUT_RDWR);
}

}  // namespace tensorlease::internal
