#pragma once

#include <cstdint>
#include <string>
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

}  // namespace tensorlease::daemon
