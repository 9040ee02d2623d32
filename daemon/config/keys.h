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

struct Key;

struct ValueKey {
  std::function<Result<>(std::string_view text)> set;
  // Text that `set` reads back the same, or nothing if the value is unset.
  std::function<std::optional<std::string>()> get;
};

struct SectionKey {
  std::vector<Key> keys;
};

// Sections of one form under names that the user picks, such as those of models.
struct TableKey {
  // Checks a name, and gives its usual spelling.
  std::function<Result<std::string>(std::string_view text)> parse_name;
  // Adds the entry if it is new.
  std::function<SectionKey(const std::string& name)> entry;
  std::function<std::vector<std::string>()> names;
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
