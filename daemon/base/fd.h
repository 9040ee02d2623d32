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

// What has come on a non-blocking socket, which may be no bytes. Nothing once it has failed, or
// ended: errno is then 0. The bytes last until the next call, so this is for the loop's thread.
std::optional<std::string_view> ReceiveSome(const Fd& socket);
// How many of the bytes a non-blocking socket took. Nothing if it has failed, and errno says why.
std::optional<size_t> SendSome(const Fd& socket, std::string_view bytes);

}  // namespace tensorlease::daemon
