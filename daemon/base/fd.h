#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace tensorlease::daemon {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(other.Release()) {}
  Fd& operator=(Fd&& other) noexcept;
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd();

  explicit operator bool() const { return number_ >= 0; }
  int Get() const { return number_; }
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

// 0 if the descriptor is not open.
uint64_t InodeOf(int descriptor);

// Whether the path still names the file that is open.
bool PathLeadsTo(const std::string& path, const Fd& file);

// The most that is read from a socket at a time.
inline constexpr size_t kReadBytes = size_t{256} << 10;

// Reads the available bytes, if any, from a non-blocking socket. Returns nullopt on an error, or
// with errno 0 at the end of input. The next call reuses the buffer, so call this only on the loop.
std::optional<std::string_view> ReceiveSome(const Fd& socket);
// Returns how many bytes a non-blocking socket accepted, or nullopt with errno set.
std::optional<size_t> SendSome(const Fd& socket, std::string_view bytes);

}  // namespace tensorlease::daemon
