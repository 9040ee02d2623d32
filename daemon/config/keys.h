// The tree of settings. Each key is declared once, bound to its member of a Config, and the file's
// reader, the flags and `check-config` all walk that tree.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// What is printed in place of a secret.
inline constexpr std::string_view kHidden = "(hidden)";

struct Key;

struct ValueKey {
  std::function<Result<>(std::string_view text)> set;
  // Text that `set` reads back the same, or nothing if the value is unset.
  std::function<std::optional<std::string>()> get;
  // Whether the value must never be printed.
  bool is_secret = false;
  // What the file that the value names held, for a value that is a path.
  const std::string* contents = nullptr;
};

struct SectionKey {
  std::vector<Key> keys;
  // If set, checks the keys against each other once all are read.
  std::function<Result<>()> check;
  // If set, one value may stand in place of the section, and goes to the key of this name.
  std::string shorthand;
};

// Sections of one form under names that the user picks, such as those of models.
struct TableKey {
  // Checks a name, and gives its usual spelling.
  std::function<Result<std::string>(std::string_view text)> parse_name;
  // Adds the entry if it is new.
  std::function<SectionKey(const std::string& name)> entry;
  std::function<std::vector<std::string>()> names;
  // Whether errors must not quote what is written in it.
  bool holds_secrets = false;
};

struct Key {
  std::string name;
  std::variant<ValueKey, SectionKey, TableKey> content;
};

// `config` must outlive the result.
SectionKey KeysOf(Config& config);

// Sets the value at a path such as "upstream.address", which must exist.
Result<> SetValue(Config& config, std::string_view path, std::string_view text);

}  // namespace tensorlease::daemon
