#include "state/state_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <boost/crc.hpp>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "base/log.h"

namespace tensorlease::daemon {
namespace {

constexpr std::string_view kMagic = "TLSTATE\n";
constexpr size_t kNumberBytes = sizeof(uint32_t);
constexpr size_t kRecordHeadBytes = 3 * kNumberBytes;

std::string Encode(uint32_t number) {
  return {reinterpret_cast<const char*>(&number), kNumberBytes};
}

uint32_t NumberAt(std::string_view bytes, size_t offset) {
  uint32_t number = 0;
  std::memcpy(&number, &bytes[offset], kNumberBytes);
  return number;
}

uint32_t Checksum(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

Failure Damaged() {
  return Fail(v1::REASON_INTERNAL, "it is damaged");
}

Result<std::string> ReadOwnFile(const Fd& file) {
  struct stat status = {};
  if (!file || fstat(file.Get(), &status) != 0) {
    return Fail(v1::REASON_INTERNAL, "{}", ErrnoText(errno));
  }
  // The file says which user holds which memory, so trust it only if our own user owns it.
  if (!S_ISREG(status.st_mode) || status.st_uid != geteuid()) {
    return Fail(v1::REASON_INTERNAL, "it is not a file of the daemon's user");
  }
  std::string bytes(status.st_size, '\0');
  if (read(file.Get(), bytes.data(), bytes.size()) != status.st_size) {
    return Fail(v1::REASON_INTERNAL, "it cannot be read whole");
  }
  return bytes;
}

// On failure, errno says why.
bool WriteWhole(const Fd& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.Get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) {
      return false;
    }
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

}  // namespace

std::string StateHeader() {
  return std::string(kMagic) + Encode(kStateFormatVersion);
}

std::string StateRecord(const std::string& key, const saved::Item* item) {
  saved::Change change;
  change.set_key(key);
  if (item != nullptr) {
    *change.mutable_item() = *item;
  }
  const std::string payload = change.SerializeAsString();
  const std::string length = Encode(payload.size());
  return length + Encode(Checksum(length)) + Encode(Checksum(payload)) + payload;
}

Result<SavedItems> ParseState(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < StateHeader().size()) {
    return Damaged();
  }
  const uint32_t version = NumberAt(bytes, kMagic.size());
  if (version != kStateFormatVersion) {
    return Fail(v1::REASON_INTERNAL, "it has format {}, and this daemon reads none newer than {}",
                version, kStateFormatVersion);
  }
  bytes.remove_prefix(StateHeader().size());

  SavedItems items;
  while (bytes.size() >= kRecordHeadBytes) {
    const uint32_t length = NumberAt(bytes, 0);
    if (Checksum(bytes.substr(0, kNumberBytes)) != NumberAt(bytes, kNumberBytes)) {
      return Damaged();
    }
    const std::string_view payload = bytes.substr(kRecordHeadBytes, length);
    if (payload.size() < length) {
      break;
    }
    saved::Change change;
    if (Checksum(payload) != NumberAt(bytes, 2 * kNumberBytes) ||
        !change.ParseFromArray(payload.data(), static_cast<int>(length))) {
      return Damaged();
    }
    if (change.has_item()) {
      items[change.key()] = change.item();
    } else {
      items.erase(change.key());
    }
    bytes.remove_prefix(kRecordHeadBytes + length);
  }
  return items;
}

SavedItems StateFile::Load(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (!file && errno == ENOENT) {
    return {};
  }
  Result<SavedItems> items = ReadOwnFile(file).and_then(ParseState);
  if (!items) {
    Log(Severity::kWarning, "ignoring the saved state {}, and removing all leases: {}", path,
        items.error().message());
  }
  return std::move(items).value_or(SavedItems());
}

StateFile::StateFile(std::string path, const SavedItems& items) : path_(std::move(path)) {
  for (const auto& [key, item] : items) {
    records_[key] = StateRecord(key, &item);
  }
  Rewrite();
}

void StateFile::Put(const std::string& key, const saved::Item& item) {
  std::string record = StateRecord(key, &item);
  std::string& current = records_[key];
  if (record != current) {
    current = std::move(record);
    Append(current);
  }
}

void StateFile::Erase(const std::string& key) {
  if (records_.erase(key) > 0) {
    Append(StateRecord(key, nullptr));
  }
}

void StateFile::Append(const std::string& record) {
  if (file_ && !WriteWhole(file_, record)) {
    GiveUp(errno);
  }
  if (--changes_until_rewrite_ == 0) {
    Rewrite();
  }
}

void StateFile::Rewrite() {
  // Rewriting costs as much as there are items, so it waits for at least as many changes.
  constexpr uint64_t kLeastChanges = 1000;
  changes_until_rewrite_ = std::max<uint64_t>(kLeastChanges, 2 * records_.size());
  std::string bytes = StateHeader();
  for (const auto& [key, record] : records_) {
    bytes += record;
  }
  const std::string draft = path_ + ".new";
  unlink(draft.c_str());
  Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600));
  if (file && WriteWhole(file, bytes) && std::rename(draft.c_str(), path_.c_str()) == 0) {
    file_ = std::move(file);
    if (std::exchange(warned_, false)) {
      Log(Severity::kInfo, "the saved state {} is written again", path_);
    }
    return;
  }
  // If the old file is still open, keep appending to it.
  if (!file_) {
    GiveUp(errno);
  }
  unlink(draft.c_str());
}

void StateFile::Restore() {
  if (!PathLeadsTo(path_, file_)) {
    file_ = {};
    Rewrite();
  }
}

void StateFile::GiveUp(int error) {
  if (!std::exchange(warned_, true)) {
    Log(Severity::kWarning,
        "cannot write the saved state {}: {}. Until it can be written, leases do not survive a "
        "restart",
        path_, ErrnoText(error));
  }
  // Remove the file, because a state that misses a change is less safe than no state.
  Remove();
}

void StateFile::Remove() {
  file_ = {};
  unlink(path_.c_str());
}

}  // namespace tensorlease::daemon
