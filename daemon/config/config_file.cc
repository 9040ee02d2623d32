#include "config/config_file.h"

#include <absl/strings/ascii.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <vector>

#include "base/text.h"
#include "config/keys.h"
#include "config/read_file.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kLargestFile = 1 << 20;
// What is printed in place of a secret.
constexpr std::string_view kHidden = "(hidden)";

// yaml-cpp never gets past a comma outside all brackets: it starts empty documents there until
// memory runs out. A dry run with this handler turns that into a syntax error.
class ProgressCheck : public YAML::EventHandler {
 public:
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(const Mark& mark) override {
    if (std::exchange(position_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "stray punctuation");
    }
  }
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnAlias(const Mark&, Anchor) override {}
  void OnScalar(const Mark&, const std::string&, Anchor, const std::string&) override {}
  void OnSequenceStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const Mark&, const std::string&, Anchor, Style) override {}
  void OnMapEnd() override {}

 private:
  int position_ = -1;
};

std::vector<YAML::Node> LoadDocuments(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  ProgressCheck check;
  while (parser.HandleNextDocument(check)) {
  }
  // yaml-cpp overlooks a quote that is never closed if the text ends in white space.
  try {
    YAML::LoadAll(text + "##");
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) {
      throw;
    }
  }
  std::vector<YAML::Node> documents;
  // A stray "---" makes an empty one.
  std::ranges::copy_if(YAML::LoadAll(text), std::back_inserter(documents),
                       [](const YAML::Node& document) { return !document.IsNull(); });
  return documents;
}

// A file's one document, or a null node if it is empty.
Result<YAML::Node> ParseYamlDocument(std::string_view bytes, std::string_view file) {
  std::string text(bytes);
  // yaml-cpp does not take a lone CR for the end of a line, so a comment would hide all the rest.
  if (text.find('\n') == std::string::npos) {
    std::ranges::replace(text, '\r', '\n');
  }
  // It takes a Ctrl-D for the end of the file. After a NUL, that byte is part of UTF-16.
  if (const size_t at = text.find_first_of({'\0', '\x04'}); at < text.size() && text[at] != '\0') {
    return Mistake("{}:{}: found the control character Ctrl-D. Remove it.", Printable(file),
                   std::ranges::count(bytes.substr(0, at), '\n') + 1);
  }
  try {
    const std::vector<YAML::Node> documents = LoadDocuments(text);
    if (documents.size() > 1) {
      return Mistake(
          "{}:{}: a second YAML document starts here. Look above for a '---', or for a "
          "line that is not 'key: value'.",
          Printable(file), documents[1].Mark().line + 1);
    }
    return documents.empty() ? YAML::Node() : documents.front();
  } catch (const YAML::Exception& error) {
    return Mistake(
        "{}:{}: not valid YAML: {}. Check the colons, quotes and indentation here and "
        "above. Use plain spaces, not tabs or no-break spaces.",
        Printable(file), error.mark.line + 1, Printable(error.msg));
  }
}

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

  template <typename... Args>
  Failure Problem(fmt::format_string<Args...> format, Args&&... args) const {
    return Mistake("{}:{}: {}{}{}", Printable(file), line, Printable(path),
                   path.empty() ? "" : ": ", fmt::format(format, std::forward<Args>(args)...));
  }

  // Says where the error is, if there is one.
  template <typename T>
  Result<T> Located(Result<T> result) const {
    return result ? result : Problem("{}", result.error().message());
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
  return Mistake("unknown key {}. {}", place.Quote(name),
                 FindHome(name, KeysOf(scratch), "").value_or(SuggestSpelling(name, names)));
}

Result<> ReadValue(const Key& value, const Place& place) {
  if (place.node.IsNull()) {
    return {};
  }
  if (!place.node.IsScalar()) {
    return place.Problem("expected one value, not {}.",
                         place.node.IsMap() ? "keys. Check the next line's indentation" : "a list");
  }
  const std::string text(absl::StripAsciiWhitespace(place.node.Scalar()));
  if (value.is_secret && text == kHidden) {
    return place.Problem(
        "this is what check-config prints in place of a secret. Write the secret.");
  }
  return place.Located(value.set(text));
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
        "expected lines of 'key: value', with a space after the colon, but found {}.",
        mapping.Quote(scalar));
  }
  std::map<std::string, int> first_lines;
  for (const auto& pair : mapping.node) {
    Place place = {pair.second, mapping.file, pair.first.Mark().line + 1, mapping.path,
                   mapping.may_hold_secret};
    if (!pair.first.IsScalar()) {
      return place.Problem("a key must be plain text. Put it in quotes.");
    }
    ASSIGN_OR_RETURN(key, place.Located(FindKey(section, pair.first.Scalar(), place)));
    if (const auto [first, is_new] = first_lines.emplace(key.name, place.line); !is_new) {
      return place.Problem("{} is given twice, here and on line {}. Keep one.", Quoted(key.name),
                           first->second);
    }
    place.path = KeyPath(mapping.path, key.name);
    place.may_hold_secret |= key.is_secret;
    RETURN_IF_ERROR(key.set ? ReadValue(key, place) : ReadSection(key, place));
  }
  return section.check ? mapping.Located(section.check()) : Result<>();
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
    return Mistake("{}: over {}, so it is not a configuration file.", Printable(file),
                   FormatBytes(kLargestFile));
  }
  ASSIGN_OR_RETURN(document, ParseYamlDocument(text, file));
  RETURN_IF_ERROR(ReadSection(KeysOf(config), {document, file, document.Mark().line + 1, ""}));
  return config;
}

Result<Config> LoadConfig(const std::string& file, Config config) {
  const auto is_too_large = [](const std::string& read) { return read.size() > kLargestFile; };
  ASSIGN_OR_RETURN(text, ReadFile(file, is_too_large));
  return ParseConfig(text, file, std::move(config));
}

std::string FormatConfig(Config config) {
  YAML::Emitter out;
  WriteSection(KeysOf(config), out);
  return fmt::format("{}\n", out.c_str());
}

}  // namespace tensorlease::daemon
