// Errors for mistakes in what a person wrote, and the likely spelling.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

template <typename... Args>
Failure Mistake(fmt::format_string<Args...> format, Args&&... args) {
  return Fail(v1::REASON_INVALID_REQUEST, format, std::forward<Args>(args)...);
}

// Only ASCII letters change.
std::string Lowercase(std::string_view text);

// The choice that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> Nearest(std::string_view word, const std::vector<std::string>& choices);

// "Did you mean 'info'?" if a choice is close, and else a sentence that lists them.
std::string SuggestSpelling(std::string_view word, const std::vector<std::string>& choices);

}  // namespace tensorlease::daemon
