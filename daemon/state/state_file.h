// The journal, in a file beside the socket. Each change is one appended record, and the file is
// replaced by a rename when most of it is outdated, so it is right after a kill at any instant.
// Nothing is synced to disk: what it describes does not survive the machine either.
//
// In its format, numbers are 4 little-endian bytes:
//
//   file    "TLSTATE\n", the format version, and records
//   record  a length, the CRC-32 of those 4 bytes, the CRC-32 of the payload, and the payload: a
//           saved::Change of that length
//
// A kill can cut the last record short, and nothing else. The length has a checksum of its own so
// that damage to it cannot pass for that.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/fd.h"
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

class StateFile final : public Journal {
 public:
  // Returns the last daemon's state. If that is unusable, logs a warning and returns an empty one.
  static SavedItems Load(const std::string& path);

  // Starts the file anew, with these items.
  StateFile(std::string path, const SavedItems& items);

  void Put(const std::string& key, const saved::Item& item) override;
  void Erase(const std::string& key) override;

  // Writes the file anew if a write has failed, or if it was deleted.
  void Restore();

  // Removes the file, when there is nothing for the next daemon to adopt.
  void Remove();

 private:
  void Append(const std::string& record);
  void Rewrite();
  void GiveUp(int error);

  std::string path_;
  // Empty while the state cannot be saved.
  Fd file_;
  bool warned_ = false;
  // The record that holds each key's item.
  std::map<std::string, std::string> records_;
  uint64_t changes_until_rewrite_ = 0;
};

}  // namespace tensorlease::daemon
