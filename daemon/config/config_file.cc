#include "config/config_file.h"

#include <absl/strings/ascii.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <vector>

#include "base/text.h"
#include "config/keys.h"
#include "config/read_file.h"
#include "config/spelling.h"
#include "config/yaml_document.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kLargestFile = 1 << 20;

std::string Trimmed(const std::string& text) {
  return std::string(absl::StripAsciiWhitespace(text));
}

std::string Join(const std::string& path, const std::string& name) {
  return path.empty() ? name : path + "." + name;
}

std::vector<std::string> Names(const SectionKey& section) {
  std::vector<std::string> names(section.keys.size());
  std::ranges::transform(section.keys, names.begin(), &Key::name);
  return names;
}

// Where a key belongs that is spelled right but indented wrong, or written as a dotted path.
std::optional<std::string> FindHome(const std::string& name, const SectionKey& section,
                                    const std::string& path) {
  for (const Key& key : section.keys) {
    const std::string key_path = Join(path, key.name);
    if (name == key.name || name == key_path) {
      return path.empty() ? fmt::format("Write '{}' without indentation.", key.name)
                          : fmt::format("Write '{}' indented under '{}'.", key.name, path);
    }
    std::optional<std::string> home;
    if (const auto* inner = std::get_if<SectionKey>(&key.content)) {
      home = FindHome(name, *inner, key_path);
    } else if (const auto* table = std::get_if<TableKey>(&key.content)) {
      home = FindHome(name, table->entry("NAME"), Join(key_path, "NAME"));
    }
    if (home) {
      return home;
    }
  }
  return std::nullopt;
}

std::string AdviceOnUnknownKey(const std::string& name, const SectionKey& section) {
  Config scratch;
  return FindHome(name, KeysOf(scratch), "").value_or(SuggestSpelling(name, Names(section)));
}

// A node of the file, with where it is.
struct Place {
  YAML::Node node;
  std::string_view file;
  // That of its key: an empty value has no line, and an alias has its anchor's.
  int line;
  // "upstream.address"; empty for the whole file.
  std::string path;
  bool may_hold_secret = false;

  std::string Quote(std::string_view text) const {
    return may_hold_secret ? std::string(kHidden) : Quoted(text);
  }

  Failure Problem(std::string_view what) const {
    return Fail(v1::REASON_INVALID_REQUEST, "{}:{}: {}{}{}", Printable(file), line, Printable(path),
                path.empty() ? "" : ": ", what);
  }
};

using ParseName = std::function<Result<std::string>(std::string_view)>;
using Entries = std::vector<std::pair<std::string, Place>>;

// The entries of a mapping, in order, each under the name that `parse_name` gives it.
Result<Entries> ListEntries(const Place& mapping, const ParseName& parse_name) {
  if (mapping.node.IsSequence()) {
    return mapping.Problem("expected lines of 'key: value', not a list. Remove the dashes.");
  }
  if (mapping.node.IsScalar() && !mapping.node.Scalar().empty()) {
    return mapping.Problem(
        fmt::format("expected lines of 'key: value', with a space after the colon, but found {}.",
                    mapping.Quote(mapping.node.Scalar())));
  }
  Entries entries;
  std::map<std::string, int> first_lines;
  for (const auto& pair : mapping.node) {
    Place place = {pair.second, mapping.file, pair.first.Mark().line + 1, mapping.path,
                   mapping.may_hold_secret};
    if (!pair.first.IsScalar()) {
      return place.Problem("a key must be plain text. Put it in quotes.");
    }
    const Result<std::string> name = parse_name(pair.first.Scalar());
    if (!name) {
      return place.Problem(name.error().message());
    }
    if (const auto [first, is_new] = first_lines.emplace(*name, place.line); !is_new) {
      return place.Problem(fmt::format("{} is given twice, here and on line {}. Keep one.",
                                       Quoted(*name), first->second));
    }
    place.path = Join(mapping.path, *name);
    entries.emplace_back(*name, place);
  }
  return entries;
}

Result<> Read(const SectionKey& section, const Place& place);

Result<> Read(const ValueKey& value, const Place& place) {
  if (place.node.IsNull()) {
    return {};
  }
  if (!place.node.IsScalar()) {
    return place.Problem(place.node.IsMap()
                             ? "expected one value, not keys. Check the next line's indentation."
                             : "expected one value, not a list.");
  }
  const std::string text = Trimmed(place.node.Scalar());
  if (value.is_secret && text == kHidden) {
    return place.Problem(
        "this is what check-config prints in place of a secret. Write the secret.");
  }
  if (const Result<> set = value.set(text); !set) {
    return place.Problem(set.error().message());
  }
  return {};
}

Result<> Read(const TableKey& table, Place place) {
  place.may_hold_secret |= table.holds_secrets;
  auto entries = ListEntries(place, table.parse_name);
  RETURN_IF_ERROR(entries);
  for (const auto& [name, entry] : *entries) {
    RETURN_IF_ERROR(Read(table.entry(name), entry));
  }
  return {};
}

const Key& KeyNamed(const SectionKey& section, const std::string& name) {
  return *std::ranges::find(section.keys, name, &Key::name);
}

// "file:/a" is a key that lacks its space, and no value.
bool UsesShorthand(const SectionKey& section, const YAML::Node& node) {
  const auto starts_it = [&](const Key& key) { return node.Scalar().starts_with(key.name + ":"); };
  return !section.shorthand.empty() && node.IsScalar() &&
         std::ranges::none_of(section.keys, starts_it);
}

Result<> ReadKeys(const SectionKey& section, const Place& place) {
  if (UsesShorthand(section, place.node)) {
    return Read(std::get<ValueKey>(KeyNamed(section, section.shorthand).content), place);
  }
  auto entries = ListEntries(place, [&](std::string_view text) -> Result<std::string> {
    std::string name(text);
    if (std::ranges::count(section.keys, name, &Key::name) == 0) {
      return Fail(v1::REASON_INVALID_REQUEST, "unknown key {}. {}", place.Quote(name),
                  AdviceOnUnknownKey(name, section));
    }
    return name;
  });
  RETURN_IF_ERROR(entries);
  for (const auto& entry : *entries) {
    const auto read = [&](const auto& content) { return Read(content, entry.second); };
    RETURN_IF_ERROR(std::visit(read, KeyNamed(section, entry.first).content));
  }
  return {};
}

Result<> Read(const SectionKey& section, const Place& place) {
  RETURN_IF_ERROR(ReadKeys(section, place));
  if (const Result<> checked = section.check ? section.check() : Result<>(); !checked) {
    return place.Problem(checked.error().message());
  }
  return {};
}

void Write(const SectionKey& section, YAML::Emitter& out);

void Write(const ValueKey& value, YAML::Emitter& out) {
  if (const auto text = value.get()) {
    out << (value.is_secret ? std::string(kHidden) : *text);
  } else {
    out << YAML::Null;
  }
}

void Write(const TableKey& table, YAML::Emitter& out) {
  const std::vector<std::string> names = table.names();
  out << (names.empty() ? YAML::Flow : YAML::Block) << YAML::BeginMap;
  for (const std::string& name : names) {
    out << YAML::Key << name << YAML::Value;
    Write(table.entry(name), out);
  }
  out << YAML::EndMap;
}

void Write(const SectionKey& section, YAML::Emitter& out) {
  out << YAML::BeginMap;
  for (const Key& key : section.keys) {
    out << YAML::Key << key.name << YAML::Value;
    std::visit([&](const auto& content) { Write(content, out); }, key.content);
  }
  out << YAML::EndMap;
}

}  // namespace

Result<Config> ParseConfig(std::string_view text, std::string_view file, Config config) {
  if (text.size() > kLargestFile) {
    return Fail(v1::REASON_INVALID_REQUEST, "{}: over {}, so it is not a configuration file.",
                Printable(file), FormatBytes(kLargestFile));
  }
  auto document = ParseYamlDocument(text, file);
  RETURN_IF_ERROR(document);
  RETURN_IF_ERROR(Read(KeysOf(config), {*document, file, document->Mark().line + 1, ""}));
  return config;
}

Result<Config> LoadConfig(const std::string& file, Config config) {
  auto text = ReadFile(file, IsLargerThan<kLargestFile>);
  RETURN_IF_ERROR(text);
  return ParseConfig(*text, file, std::move(config));
}

std::string FormatConfig(Config config) {
  YAML::Emitter out;
  Write(KeysOf(config), out);
  return fmt::format("{}\n", out.c_str());
}

}  // namespace tensorlease::daemon
