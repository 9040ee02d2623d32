// The tree of settings. Each key is declared once, bound to its member of a Config, and the file's
// reader, the flags, `check-config` and a reload all walk that tree.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// A value, a section of fixed keys, or a table of like sections under names that the user picks.
struct Key {
  std::string name;

  // Only a value has this.
  std::function<Result<>(std::string_view text)> set;
  // The value when the tree was made, as `set` reads it. Nothing if it was unset.
  std::optional<std::string> text;
  // What the file held, for a value that is a path.
  std::string contents;

  // A section's keys, or a table's entries.
  std::vector<Key> keys;
  // If set, checks the keys against each other once all are read.
  std::function<Result<>()> check;
  // Whether one value may stand in place of the section, and goes to its first key.
  bool has_shorthand = false;

  // Only a table has these. The first normalises a name, and the second adds its entry if it is
  // new.
  std::function<Result<std::string>(std::string_view text)> parse_name;
  std::function<Key(const std::string& name)> entry;

  // Such a value is never printed, and errors quote nothing that is written in such a table.
  bool is_secret = false;
};

// `config` must outlive the result.
Key KeysOf(Config& config);

// The path of a key, such as "upstream.address", given that of its section.
std::string KeyPath(const std::string& section, const std::string& name);

// The path must exist.
Result<> SetValue(Config& config, const std::string& path, std::string_view text);

// The paths of the keys whose values differ, or whose files do.
std::vector<std::string> ChangedKeys(Config before, Config after);

}  // namespace tensorlease::daemon
