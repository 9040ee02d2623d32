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

// The last descriptors are reserved for essential work. As they run out, the daemon first refuses
// leases, then sessions, then new connections to Triton's HTTP port. The rest are for gRPC
// connections to Triton, the daemon's own files, and health and status calls.
enum class DescriptorUse : uint8_t { kLease, kSession, kHttpToTriton };

// The number of descriptors that leases may not use.
int ReservedDescriptors();

// The kernel gives out the lowest free number, so a high one means that all below it are taken.
bool IsInReserve(int descriptor, DescriptorUse use);

// Returns the descriptor, unless this use may not have it. Then it closes it, and sets errno to
// EMFILE.
Fd UnlessInReserve(Fd descriptor, DescriptorUse use);

// The most that is read from a socket at a time.
inline constexpr size_t kReadBytes = size_t{256} << 10;

// Reads the available bytes, if any, from a non-blocking socket. Returns nullopt on an error, or
// with errno 0 at the end of input. The next call reuses the buffer, so call this only on the loop.
std::optional<std::string_view> ReceiveSome(const Fd& socket);
// Returns how many bytes a non-blocking socket accepted, or nullopt with errno set.
std::optional<size_t> SendSome(const Fd& socket, std::string_view bytes);

}  // namespace tensorlease::daemon
