#include "config/values.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <grp.h>
#include <pwd.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <vector>

#include "base/text.h"
#include "config/quantity.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

// Calls one of getpwnam_r's family. The strings of `entry` then lie in `storage`.
template <typename Key, typename Entry>
bool LookUp(int (*function)(Key, Entry*, char*, size_t, Entry**), Key key, Entry& entry,
            std::vector<char>& storage) {
  Entry* found = nullptr;
  storage.resize(4096);
  while (function(key, &entry, storage.data(), storage.size(), &found) == ERANGE) {
    storage.resize(storage.size() * 2);
  }
  return found != nullptr;
}

// Those in /etc/passwd or /etc/group. Listing the accounts of a directory service can take long.
std::vector<std::string> LocalAccounts(const char* database) {
  std::vector<std::string> names;
  std::ifstream file(database);
  for (std::string line; std::getline(file, line);) {
    names.push_back(line.substr(0, line.find(':')));
  }
  return names;
}

template <typename Entry>
Result<uint32_t> ParseAccount(std::string_view kind, const char* database, std::string_view text,
                              int (*by_name)(const char*, Entry*, char*, size_t, Entry**),
                              uint32_t Entry::* id) {
  if (std::ranges::all_of(text, absl::ascii_isdigit)) {
    // The kernel takes the last id to mean "no one".
    return ParseWholeNumber(text, 0, std::numeric_limits<uint32_t>::max() - 1);
  }
  Entry entry = {};
  std::vector<char> storage;
  const std::string name(text);
  if (name.find('\0') != std::string::npos || !LookUp(by_name, name.c_str(), entry, storage)) {
    const std::optional<std::string> nearest = Nearest(text, LocalAccounts(database));
    return Mistake(
        "this host has no {} {}. {}For one that exists only in a container, give its number.", kind,
        Quoted(text), nearest ? fmt::format("Did you mean {}? ", Quoted(*nearest)) : "");
  }
  return entry.*id;
}

// Only RAM bounds a tmpfs that was mounted with no size.
uint64_t PagesInShm(uint64_t page_size) {
  struct statvfs shm = {};
  const bool has_size = statvfs("/dev/shm", &shm) == 0 && shm.f_blocks > 0;
  return has_size ? shm.f_blocks * shm.f_frsize / page_size : sysconf(_SC_PHYS_PAGES);
}

// Case and separators do not matter. Gives the choice as it is listed.
Result<std::string> ParseChoice(std::string_view text, std::string_view kind,
                                const std::vector<std::string>& choices) {
  const auto letters = [](std::string_view word) {
    return absl::StrReplaceAll(Lowercase(word), {{"_", ""}, {"-", ""}, {" ", ""}});
  };
  const auto choice = std::ranges::find(choices, letters(text), letters);
  if (choice == choices.end()) {
    return Mistake("{} is not {}. {}", Quoted(text), kind, SuggestSpelling(text, choices));
  }
  return *choice;
}

}  // namespace

Result<bool> ParseBool(std::string_view text) {
  const std::string word = Lowercase(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") {
    return true;
  }
  if (word == "false" || word == "no" || word == "off" || word == "0") {
    return false;
  }
  return Mistake("{} is neither true nor false. {}", Quoted(text),
                 SuggestSpelling(text, {"true", "false"}));
}

Result<std::string> ParseLogLevel(std::string_view text) {
  return ParseChoice(Lowercase(text) == "warn" ? "warning" : text, "a log level",
                     {"debug", "info", "warning", "error"});
}

Result<std::string> ParseLogFormat(std::string_view text) {
  return ParseChoice(text, "a format of the log", {"text", "json"});
}

Result<OnSigterm> ParseOnSigterm(std::string_view text) {
  const auto action = ParseChoice(text, "stop or hand_over", {"stop", "hand_over"});
  RETURN_IF_ERROR(action);
  return *action == "stop" ? OnSigterm::kStop : OnSigterm::kHandOver;
}

Result<std::string> ParseInstance(std::string_view text) {
  constexpr size_t kLongest = 64;
  const auto is_allowed = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '-' || letter == '_';
  };
  if (text.size() > kLongest || !std::ranges::all_of(text, is_allowed)) {
    return Mistake("{} cannot name an instance. Use up to {} letters, digits, '-' and '_'.",
                   Quoted(text), kLongest);
  }
  return std::string(text);
}

Result<std::string> ParseGpuUuid(std::string_view text) {
  constexpr std::string_view kPattern = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
  constexpr std::string_view kPrefix = "gpu-";
  std::string digits = Lowercase(text);
  if (digits.starts_with(kPrefix)) {
    digits.erase(0, kPrefix.size());
  }
  const auto fits = [](char letter, char expected) {
    return expected == 'x' ? absl::ascii_isxdigit(letter) : letter == expected;
  };
  if (!std::ranges::equal(digits, kPattern, fits)) {
    return Mistake("{} is not a GPU's UUID. Write all of it, as `nvidia-smi -L` prints it: GPU-{}.",
                   Quoted(text), kPattern);
  }
  return "GPU-" + digits;
}

Result<uint64_t> ParseHostMemory(std::string_view text) {
  if (!text.ends_with('%')) {
    return ParseSize(text);
  }
  const uint64_t page_size = sysconf(_SC_PAGESIZE);
  return ParsePercentage(text, PagesInShm(page_size)).map([&](uint64_t pages) {
    return pages * page_size;
  });
}

Result<uint64_t> ParseGpuMemory(std::string_view text) {
  if (text.ends_with('%')) {
    return Mistake(
        "{} is a percentage, which only host memory can be: the daemon opens no GPU until "
        "it is leased from. Write a size like 2GiB.",
        Quoted(text));
  }
  return ParseSize(text);
}

Result<uint32_t> ParseUser(std::string_view text) {
  return ParseAccount("user", "/etc/passwd", text, getpwnam_r, &passwd::pw_uid);
}

Result<uint32_t> ParseGroup(std::string_view text) {
  return ParseAccount("group", "/etc/group", text, getgrnam_r, &group::gr_gid);
}

std::string UserName(uint32_t uid) {
  passwd entry = {};
  std::vector<char> storage;
  return LookUp(getpwuid_r, uid, entry, storage) ? entry.pw_name : std::to_string(uid);
}

}  // namespace tensorlease::daemon
