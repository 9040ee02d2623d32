// The values of settings and flags as people write them, brought to the form that the daemon uses.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/duration.h"
#include "base/result.h"

namespace tensorlease::daemon {

Result<uint64_t> ParseWholeNumber(std::string_view text, uint64_t least, uint64_t most);
// Bytes: "512MiB", "1.5 GB", "2G", "4096". Only kB, MB, GB and TB are powers of 1,000.
Result<uint64_t> ParseSize(std::string_view text);
// That part of `whole`: "50%", "12.5 %".
Result<uint64_t> ParsePercentage(std::string_view text, uint64_t whole);
// A size, or a percentage of /dev/shm.
Result<uint64_t> ParseHostMemory(std::string_view text);
// "250ms", "1.5 s", "1m30s", "2 minutes". A bare number is seconds.
Result<Duration> ParseDuration(std::string_view text);
// Unlike FormatBytes and FormatDuration these never round, so they read back the same.
std::string ExactSize(uint64_t bytes);
std::string ExactDuration(Duration duration);

// true, yes, on and 1, or their opposites, in any case.
Result<bool> ParseBool(std::string_view text);
Result<std::string> ParseInstance(std::string_view text);
// Whether the text has only ASCII letters, digits and these marks.
bool IsWord(std::string_view text, std::string_view marks);

// By name or number. A number need not be known on this host: it may be a container's.
Result<uint32_t> ParseUser(std::string_view text);
Result<uint32_t> ParseGroup(std::string_view text);
// The name of a uid, or its number if it has none.
std::string UserName(uint32_t uid);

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
