// The settings' values that are words and names.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// true, yes, on and 1, or their opposites, in any case.
Result<bool> ParseBool(std::string_view text);

// Gives "debug", "info", "warning" or "error".
Result<std::string> ParseLogLevel(std::string_view text);
// Gives "text" or "json".
Result<std::string> ParseLogFormat(std::string_view text);

Result<OnSigterm> ParseOnSigterm(std::string_view text);

Result<std::string> ParseInstance(std::string_view text);

// Gives the UUID as nvidia-smi prints it, whatever its case, and with or without "GPU-".
Result<std::string> ParseGpuUuid(std::string_view text);

// A size, or a percentage of /dev/shm.
Result<uint64_t> ParseHostMemory(std::string_view text);
Result<uint64_t> ParseGpuMemory(std::string_view text);

// By name or number. A number need not be known on this host: it may be a container's.
Result<uint32_t> ParseUser(std::string_view text);
Result<uint32_t> ParseGroup(std::string_view text);

// The name of a uid, or its number if it has none.
std::string UserName(uint32_t uid);

}  // namespace tensorlease::daemon
