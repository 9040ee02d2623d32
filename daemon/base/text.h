// Text for people.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/duration.h"

namespace tensorlease::daemon {

// "61 MiB", "1.5 GiB", "64 B".
std::string FormatBytes(uint64_t bytes);

// "250us", "12ms", "3s", "41m", "2h", "5d".
std::string FormatDuration(Duration duration);
// "2.5s", "1m30s". It rounds to three digits, which hides the time that a deadline lost in transit.
std::string FormatTimeout(Duration timeout);

// "1 lease", "2 leases".
std::string Count(uint64_t count, std::string_view noun);

// "Triton 2.51.0". `other_server` is the name of one that is no Triton. Either may be empty.
std::string ServerWithVersion(const std::string& other_server, const std::string& version);

// "[1, 3, 224, 224]".
std::string FormatShape(std::span<const int64_t> shape);

// Someone else's text, safe for a terminal or a log: control characters, direction overrides,
// unusual spaces and invalid UTF-8 are written as escapes.
std::string Printable(std::string_view text);

// Printable, in quotes, and cut short if it is long. For names in messages.
std::string Quoted(std::string_view name);

// At most `most_bytes` of valid UTF-8, with "..." at the end if any is left out.
std::string Abridged(std::string_view text, size_t most_bytes);

// Escapes only invalid UTF-8, which a protobuf string must not hold.
std::string ValidUtf8(std::string text);

}  // namespace tensorlease::daemon
