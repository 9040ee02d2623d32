#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorlease::daemon {

// Only ASCII letters change.
std::string Lowercase(std::string_view text);

// The choice that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> Nearest(std::string_view word, const std::vector<std::string>& choices);

// "Did you mean 'info'?" if a choice is close, and else a sentence that lists them.
std::string SuggestSpelling(std::string_view word, const std::vector<std::string>& choices);

}  // namespace tensorlease::daemon
