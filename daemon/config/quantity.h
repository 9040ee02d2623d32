// Numbers, sizes and times, as people write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/duration.h"
#include "base/result.h"

namespace tensorlease::daemon {

Result<uint64_t> ParseWholeNumber(std::string_view text, uint64_t least, uint64_t most);

// Bytes: "512MiB", "1.5 GB", "2G", "4096". kB, MB, GB and TB are powers of 1,000; the rest of
// 1,024.
Result<uint64_t> ParseSize(std::string_view text);

// That part of `whole`: "50%", "12.5 %".
Result<uint64_t> ParsePercentage(std::string_view text, uint64_t whole);

// "250ms", "1.5 s", "1m30s", "2 minutes". A bare number is seconds.
Result<Duration> ParseDuration(std::string_view text);

// Unlike FormatBytes and FormatDuration these never round, so they read back the same.
std::string ExactSize(uint64_t bytes);
std::string ExactDuration(Duration duration);

}  // namespace tensorlease::daemon
