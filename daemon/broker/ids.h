// Ids have types of their own, so that two cannot be swapped. None is ever reused.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

namespace tensorlease::daemon {

enum class SessionId : uint64_t {};
enum class LeaseId : uint64_t {};

// The owner of a request that has no session.
inline constexpr SessionId kNoSession{0};

constexpr uint64_t Number(SessionId id) {
  return static_cast<uint64_t>(id);
}
constexpr uint64_t Number(LeaseId id) {
  return static_cast<uint64_t>(id);
}

// A sequence's id in the upstream.
using SequenceId = std::variant<uint64_t, std::string>;

// Who is calling, as the kernel says.
struct Caller {
  bool MaySee(const Caller& other) const { return administrator || uid == other.uid; }

  // 0 if the process cannot be seen from the daemon's PID namespace.
  uint32_t pid = 0;
  uint32_t uid = 0;
  bool administrator = false;
};

}  // namespace tensorlease::daemon
