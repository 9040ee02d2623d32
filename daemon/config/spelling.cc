#include "config/spelling.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// Levenshtein's distance, ignoring case.
size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t column = 1; column <= to.size(); ++column) {
      const bool same = absl::ascii_tolower(letter) == absl::ascii_tolower(to[column - 1]);
      const size_t replaced = diagonal + (same ? 0 : 1);
      diagonal = row[column];
      row[column] = std::min({replaced, row[column] + 1, row[column - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string Lowercase(std::string_view text) {
  return absl::AsciiStrToLower(std::string(text));
}

std::optional<std::string> Nearest(std::string_view word, const std::vector<std::string>& choices) {
  std::optional<std::string> nearest;
  // Two edits cover a pair of swapped letters; longer words may have more slips.
  size_t allowed = std::max<size_t>(2, word.size() / 3);
  for (const std::string& choice : std::views::reverse(choices)) {
    const size_t distance = EditDistance(word, choice);
    if (distance <= allowed && distance < choice.size()) {
      nearest = choice;
      allowed = distance;
    }
  }
  return nearest;
}

std::string SuggestSpelling(std::string_view word, const std::vector<std::string>& choices) {
  if (const auto nearest = Nearest(word, choices)) {
    return fmt::format("Did you mean {}?", Quoted(*nearest));
  }
  if (choices.empty()) {
    return "There are none.";
  }
  return Printable(fmt::format("The choices are: {}.", fmt::join(choices, ", ")));
}

}  // namespace tensorlease::daemon
