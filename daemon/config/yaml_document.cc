#include "config/yaml_document.h"

#include <absl/strings/str_split.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "base/text.h"
#include "config/plain_text.h"

namespace tensorlease::daemon {
namespace {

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
  std::vector<YAML::Node> documents;
  // A stray "---" makes an empty one.
  std::ranges::copy_if(YAML::LoadAll(text), std::back_inserter(documents),
                       [](const YAML::Node& document) { return !document.IsNull(); });
  return documents;
}

std::string_view AdviceOnLine(std::string_view line) {
  if (line.find('\t') < line.find_first_not_of(" \t")) {
    return "Indent with spaces, not tabs.";
  }
  if (line.starts_with("```")) {
    return "Remove the lines of backticks, which are Markdown.";
  }
  return "Check the indentation, colons and quotes here and on the line before.";
}

Failure SyntaxError(const YAML::Exception& error, const std::string& text, std::string_view file) {
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  const size_t index = std::min<size_t>(std::max(error.mark.line, 0), lines.size() - 1);
  return Fail(v1::REASON_INVALID_REQUEST, "{}:{}: not valid YAML: {}. {}", Printable(file),
              index + 1, Printable(error.msg), AdviceOnLine(lines[index]));
}

}  // namespace

Result<YAML::Node> ParseYamlDocument(std::string_view bytes, std::string_view file) {
  auto text = ToPlainText(bytes, file);
  RETURN_IF_ERROR(text);
  // yaml-cpp overlooks a quote that is never closed if the text ends in white space.
  text->erase(text->find_last_not_of(" \t\n") + 1);
  try {
    const std::vector<YAML::Node> documents = LoadDocuments(*text);
    if (documents.size() > 1) {
      return Fail(v1::REASON_INVALID_REQUEST,
                  "{}:{}: a second YAML document starts here. Look above for a '---', or for a "
                  "line that is not 'key: value'.",
                  Printable(file), documents[1].Mark().line + 1);
    }
    return documents.empty() ? YAML::Node() : documents.front();
  } catch (const YAML::Exception& error) {
    return SyntaxError(error, *text, file);
  }
}

}  // namespace tensorlease::daemon
