// Addresses as people write them, brought to the one form that the daemon uses.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"

namespace tensorlease::daemon {

// The path in "PATH", "unix:PATH" or "unix:///PATH".
Result<std::string> ParseSocketPath(std::string_view text);

// Gives "host:port" or "unix:PATH". The scheme, the host or the port may be left out.
Result<std::string> ParseGrpcAddress(std::string_view text);

// Whether the address starts with "grpcs://" or "https://".
bool AsksForTls(std::string_view text);

// Each gives "host:port", or "" for "".
Result<std::string> ParseHttpAddress(std::string_view text);
Result<std::string> ParseMetricsAddress(std::string_view text);

// A host as a certificate names it, or "".
Result<std::string> ParseServerName(std::string_view text);

}  // namespace tensorlease::daemon
