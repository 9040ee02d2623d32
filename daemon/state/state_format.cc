#include "state/state_format.h"

#include <boost/crc.hpp>
#include <cstring>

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

}  // namespace tensorlease::daemon
