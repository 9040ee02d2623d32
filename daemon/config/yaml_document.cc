#include "config/yaml_document.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "base/text.h"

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

// yaml-cpp overlooks a quote that is never closed if the text ends in white space.
void CheckQuotes(const std::string& text) {
  try {
    YAML::LoadAll(text + "##");
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) {
      throw;
    }
  }
}

std::vector<YAML::Node> LoadDocuments(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  ProgressCheck check;
  while (parser.HandleNextDocument(check)) {
  }
  CheckQuotes(text);
  std::vector<YAML::Node> documents;
  // A stray "---" makes an empty one.
  std::ranges::copy_if(YAML::LoadAll(text), std::back_inserter(documents),
                       [](const YAML::Node& document) { return !document.IsNull(); });
  return documents;
}

}  // namespace

Result<YAML::Node> ParseYamlDocument(std::string_view bytes, std::string_view file) {
  std::string text(bytes);
  // yaml-cpp does not take a lone CR for the end of a line, so a comment would hide all the rest.
  if (text.find('\n') == std::string::npos) {
    std::ranges::replace(text, '\r', '\n');
  }
  // It takes a Ctrl-D for the end of the file. After a NUL, that byte is part of UTF-16.
  if (const size_t at = text.find_first_of({'\0', '\x04'}); at < text.size() && text[at] != '\0') {
    return Fail(v1::REASON_INVALID_REQUEST, "{}:{}: found the control character Ctrl-D. Remove it.",
                Printable(file), std::ranges::count(bytes.substr(0, at), '\n') + 1);
  }
  try {
    const std::vector<YAML::Node> documents = LoadDocuments(text);
    if (documents.size() > 1) {
      return Fail(v1::REASON_INVALID_REQUEST,
                  "{}:{}: a second YAML document starts here. Look above for a '---', or for a "
                  "line that is not 'key: value'.",
                  Printable(file), documents[1].Mark().line + 1);
    }
    return documents.empty() ? YAML::Node() : documents.front();
  } catch (const YAML::Exception& error) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "{}:{}: not valid YAML: {}. Check the colons, quotes and indentation here and "
                "above. Use plain spaces, not tabs or no-break spaces.",
                Printable(file), error.mark.line + 1, Printable(error.msg));
  }
}

}  // namespace tensorlease::daemon
