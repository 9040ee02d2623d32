// The format of the saved state. Numbers are 4 little-endian bytes.
//
//   file    "TLSTATE\n", the format version, and records
//   record  a length, the CRC-32 of those 4 bytes, the CRC-32 of the payload, and the payload: a
//           saved::Change of that length
//
// A kill can cut the last record short, and nothing else. The length has a checksum of its own so
// that damage to it cannot pass for that.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/result.h"
#include "broker/journal.h"

namespace tensorlease::daemon {

// Each version that was released has a sample in tests/unit/state, which must always open.
inline constexpr uint32_t kStateFormatVersion = 1;

std::string StateHeader();

// A null item erases the key.
std::string StateRecord(const std::string& key, const saved::Item* item);

// Replays a file's records into a table. Fails if the file is damaged, or has a newer format.
Result<SavedItems> ParseState(std::string_view bytes);

}  // namespace tensorlease::daemon
