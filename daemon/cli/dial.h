// Connecting to the daemon's socket. gRPC could dial by itself, but would not tell why it failed.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/fd.h"
#include "base/result.h"

namespace tensorlease::daemon {

// Fails with DAEMON_UNAVAILABLE, which is retryable unless this user lacks the permission.
Result<Fd> Dial(const std::string& path);

// The process that listens at the other end, if a signal has stopped it.
std::optional<pid_t> StoppedPeer(const Fd& connection);

}  // namespace tensorlease::daemon
