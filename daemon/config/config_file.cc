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
// What is printed in place of a secret.
constexpr std::string_view kHidden = "(hidden)";

// Where a key belongs that is spelled right but indented wrong, or written as a dotted path.
std::optional<std::string> FindHome(const std::string& name, const Key& section,
                                    const std::string& path) {
  if (section.entry) {
    return FindHome(name, section.entry("NAME"), KeyPath(path, "NAME"));
  }
  for (const Key& key : section.keys) {
    if (name == key.name || name == KeyPath(path, key.name)) {
      return path.empty() ? fmt::format("Write '{}' without indentation.", key.name)
                          : fmt::format("Write '{}' indented under '{}'.", key.name, path);
    }
    if (auto home = FindHome(name, key, KeyPath(path, key.name))) {
      return home;
    }
  }
  return std::nullopt;
}

// A node of the file, with where it is.
struct Place {
  YAML::Node node;
  std::string_view file;
  // The line of the node's key, because an empty value has no line and an alias has its anchor's.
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

Result<Key> FindKey(const Key& section, const std::string& name, const Place& place) {
  if (section.entry) {
    return section.parse_name(name).map(section.entry);
  }
  std::vector<std::string> names;
  for (const Key& key : section.keys) {
    if (key.name == name) {
      return key;
    }
    names.push_back(key.name);
  }
  Config scratch;
  return Fail(v1::REASON_INVALID_REQUEST, "unknown key {}. {}", place.Quote(name),
              FindHome(name, KeysOf(scratch), "").value_or(SuggestSpelling(name, names)));
}

Result<> ReadValue(const Key& value, const Place& place) {
  if (place.node.IsNull()) {
    return {};
  }
  if (!place.node.IsScalar()) {
    return place.Problem(place.node.IsMap()
                             ? "expected one value, not keys. Check the next line's indentation."
                             : "expected one value, not a list.");
  }
  const std::string text(absl::StripAsciiWhitespace(place.node.Scalar()));
  if (value.is_secret && text == kHidden) {
    return place.Problem(
        "this is what check-config prints in place of a secret. Write the secret.");
  }
  if (const Result<> set = value.set(text); !set) {
    return place.Problem(set.error().message());
  }
  return {};
}

Result<> ReadSection(const Key& section, const Place& mapping) {
  const std::string& scalar = mapping.node.Scalar();
  // "file:/a" is a key that is missing the space after its colon, not a value.
  const auto starts_it = [&](const Key& key) { return scalar.starts_with(key.name + ":"); };
  if (mapping.node.IsSequence()) {
    return mapping.Problem("expected lines of 'key: value', not a list. Remove the dashes.");
  }
  if (!scalar.empty() && section.has_shorthand && std::ranges::none_of(section.keys, starts_it)) {
    RETURN_IF_ERROR(ReadValue(section.keys.front(), mapping));
  } else if (!scalar.empty()) {
    return mapping.Problem(
        fmt::format("expected lines of 'key: value', with a space after the colon, but found {}.",
                    mapping.Quote(scalar)));
  }
  std::map<std::string, int> first_lines;
  for (const auto& pair : mapping.node) {
    Place place = {pair.second, mapping.file, pair.first.Mark().line + 1, mapping.path,
                   mapping.may_hold_secret};
    if (!pair.first.IsScalar()) {
      return place.Problem("a key must be plain text. Put it in quotes.");
    }
    const Result<Key> key = FindKey(section, pair.first.Scalar(), place);
    if (!key) {
      return place.Problem(key.error().message());
    }
    if (const auto [first, is_new] = first_lines.emplace(key->name, place.line); !is_new) {
      return place.Problem(fmt::format("{} is given twice, here and on line {}. Keep one.",
                                       Quoted(key->name), first->second));
    }
    place.path = KeyPath(mapping.path, key->name);
    place.may_hold_secret |= key->is_secret;
    RETURN_IF_ERROR(key->set ? ReadValue(*key, place) : ReadSection(*key, place));
  }
  if (const Result<> checked = section.check ? section.check() : Result<>(); !checked) {
    return mapping.Problem(checked.error().message());
  }
  return {};
}

void WriteSection(const Key& section, YAML::Emitter& out) {
  out << (section.keys.empty() ? YAML::Flow : YAML::Block) << YAML::BeginMap;
  for (const Key& key : section.keys) {
    out << YAML::Key << key.name << YAML::Value;
    if (!key.set) {
      WriteSection(key, out);
    } else if (key.text) {
      out << (key.is_secret ? std::string(kHidden) : *key.text);
    } else {
      out << YAML::Null;
    }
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
  RETURN_IF_ERROR(ReadSection(KeysOf(config), {*document, file, document->Mark().line + 1, ""}));
  return config;
}

Result<Config> LoadConfig(const std::string& file, Config config) {
  auto text = ReadFile(file, IsLargerThan<kLargestFile>);
  RETURN_IF_ERROR(text);
  return ParseConfig(*text, file, std::move(config));
}

std::string FormatConfig(Config config) {
  YAML::Emitter out;
  WriteSection(KeysOf(config), out);
  return fmt::format("{}\n", out.c_str());
}

}  // namespace tensorlease::daemon
