#include "config/values.h"

#include <absl/strings/ascii.h>
#include <grp.h>
#include <pwd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <vector>

#include "base/text.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

// Calls one of getpwnam_r's family, and gives a copy of one field of the entry.
template <typename Value, typename Key, typename Entry>
std::optional<Value> LookUp(int (*function)(Key, Entry*, char*, size_t, Entry**), Key key,
                            auto field) {
  Entry entry = {};
  Entry* found = nullptr;
  std::vector<char> storage(4096);
  while (function(key, &entry, storage.data(), storage.size(), &found) == ERANGE) {
    storage.resize(storage.size() * 2);
  }
  return found == nullptr ? std::nullopt : std::optional<Value>(entry.*field);
}

Result<uint32_t> ParseAccount(std::string_view kind, const char* database, const std::string& name,
                              auto by_name, auto id_field) {
  if (std::ranges::all_of(name, absl::ascii_isdigit)) {
    // The kernel takes the last id to mean "no one".
    return ParseWholeNumber(name, 0, UINT32_MAX - 1);
  }
  const std::optional<uint32_t> id = LookUp<uint32_t>(by_name, name.c_str(), id_field);
  if (id && name.find('\0') == std::string::npos) {
    return *id;
  }
  // Suggest only local accounts, since listing those of a directory service can take long.
  std::vector<std::string> names;
  std::ifstream file(database);
  for (std::string line; std::getline(file, line);) {
    names.push_back(line.substr(0, line.find(':')));
  }
  const std::optional<std::string> nearest = Nearest(name, names);
  return Mistake(
      "this host has no {} {}. {}For one that exists only in a container, give its number.", kind,
      Quoted(name), nearest ? fmt::format("Did you mean {}? ", Quoted(*nearest)) : "");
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

Result<std::string> ParseInstance(std::string_view text) {
  constexpr size_t kLongest = 64;
  if (text.size() > kLongest || !IsWord(text, "-_")) {
    return Mistake("{} cannot name an instance. Use up to {} letters, digits, '-' and '_'.",
                   Quoted(text), kLongest);
  }
  return std::string(text);
}

bool IsWord(std::string_view text, std::string_view marks) {
  return std::ranges::all_of(text, [marks](char letter) {
    return absl::ascii_isalnum(letter) || marks.find(letter) != std::string_view::npos;
  });
}

Result<uint32_t> ParseUser(std::string_view text) {
  return ParseAccount("user", "/etc/passwd", std::string(text), getpwnam_r, &passwd::pw_uid);
}

Result<uint32_t> ParseGroup(std::string_view text) {
  return ParseAccount("group", "/etc/group", std::string(text), getgrnam_r, &group::gr_gid);
}

std::string UserName(uint32_t uid) {
  return LookUp<std::string>(getpwuid_r, uid, &passwd::pw_name).value_or(std::to_string(uid));
}

}  // namespace tensorlease::daemon
