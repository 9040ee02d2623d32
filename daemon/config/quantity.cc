#include "config/quantity.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "base/text.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

// Its mantissa holds every 64-bit integer.
using Amount = long double;

struct Unit {
  uint64_t factor;
  // Separated by spaces, the usual one first. Case does not matter.
  const char* spellings;
};

// Largest first.
constexpr auto kSizeUnits = std::to_array<Unit>({
    {uint64_t{1} << 40, "TiB Ti T"},
    {1'000'000'000'000, "TB"},
    {uint64_t{1} << 30, "GiB Gi G"},
    {1'000'000'000, "GB"},
    {uint64_t{1} << 20, "MiB Mi M"},
    {1'000'000, "MB"},
    {uint64_t{1} << 10, "KiB Ki K"},
    {1'000, "kB"},
    {1, "B byte bytes"},
});

constexpr uint64_t kSecond = 1'000'000;
constexpr auto kTimeUnits = std::to_array<Unit>({
    {86'400 * kSecond, "d day days"},
    {3'600 * kSecond, "h hr hrs hour hours"},
    {60 * kSecond, "m min mins minute minutes"},
    {kSecond, "s sec secs second seconds"},
    {1'000, "ms msec millisecond milliseconds"},
    {1, "us µs μs usec microsecond microseconds"},
});

std::vector<std::string> Spellings(const Unit& unit) {
  return absl::StrSplit(unit.spellings, ' ');
}

bool IsDigit(std::string_view text, size_t index) {
  return index < text.size() && absl::ascii_isdigit(text[index]);
}

void SkipSpaces(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
}

// Takes "12", "1.5", ".5" or "4_096" off the front.
std::optional<Amount> TakeNumber(std::string_view& text) {
  Amount digits = 0;
  Amount divisor = 1;
  bool in_fraction = false;
  size_t length = 0;
  for (; length < text.size(); ++length) {
    if (IsDigit(text, length)) {
      digits = (digits * 10) + (text[length] - '0');
      divisor *= in_fraction ? 10 : 1;
    } else if (text[length] == '.' && !in_fraction && IsDigit(text, length + 1)) {
      in_fraction = true;
    } else if (text[length] != '_' || length == 0 || !IsDigit(text, length + 1)) {
      break;
    }
  }
  text.remove_prefix(length);
  SkipSpaces(text);
  return length == 0 ? std::nullopt : std::optional(digits / divisor);
}

std::string_view TakeWord(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find_first_of("0123456789., \t"));
  text.remove_prefix(word.size());
  SkipSpaces(text);
  return word;
}

Failure NotA(std::string_view kind, std::string_view text, std::string_view advice) {
  if (text.starts_with('-') && IsDigit(text, 1)) {
    advice = "It cannot be negative.";
  } else if (text.find(',') != std::string_view::npos) {
    advice = "A comma is ambiguous: write 4096 or 1.5.";
  }
  return Fail(v1::REASON_INVALID_REQUEST, "{} is not {}. {}", Quoted(text), kind, advice);
}

struct Measure {
  std::string_view kind;
  std::string_view examples;
  std::span<const Unit> units;
  // What a number with no unit counts.
  uint64_t bare_factor;
  uint64_t most;
  // Whether "1m30s" is a sum.
  bool adds_terms;
};

Result<uint64_t> FindFactor(const Measure& measure, std::string_view word, std::string_view text) {
  std::vector<std::string> usual;
  for (const Unit& unit : measure.units) {
    const std::vector<std::string> spellings = Spellings(unit);
    if (std::ranges::count(spellings, Lowercase(word), Lowercase) > 0) {
      return unit.factor;
    }
    usual.push_back(spellings.front());
  }
  return NotA(measure.kind, text,
              word.empty() ? measure.examples
                           : fmt::format("{} is not a unit. {}", Quoted(word),
                                         SuggestSpelling(word, usual)));
}

Result<uint64_t> ParseMeasure(const Measure& measure, std::string_view text) {
  std::string_view rest = text;
  Amount total = 0;
  for (bool first = true; first || !rest.empty(); first = false) {
    const std::optional<Amount> number = TakeNumber(rest);
    if (!number || (!first && !measure.adds_terms)) {
      return NotA(measure.kind, text, measure.examples);
    }
    const bool bare = first && rest.empty();
    auto factor = bare ? measure.bare_factor : FindFactor(measure, TakeWord(rest), text);
    RETURN_IF_ERROR(factor);
    total += *number * *factor;
  }
  // Rounding down to 0 would change the meaning: it often stands for "no limit".
  total = total > 0 && total < 1 ? 1 : std::round(total);
  if (total > measure.most || std::isnan(total)) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} is too large for {}.", Quoted(text), measure.kind);
  }
  return static_cast<uint64_t>(total);
}

std::string InLargestWholeUnit(uint64_t amount, std::span<const Unit> units) {
  if (amount == 0) {
    return "0";
  }
  const Unit& unit = *std::ranges::find_if(
      units, [&](const Unit& candidate) { return amount % candidate.factor == 0; });
  return fmt::format("{}{}", amount / unit.factor, Spellings(unit).front());
}

}  // namespace

Result<uint64_t> ParseWholeNumber(std::string_view text, uint64_t least, uint64_t most) {
  std::string_view rest = text;
  const std::optional<Amount> number = TakeNumber(rest);
  if (!number || !rest.empty() || *number != std::floor(*number) || *number < least ||
      *number > most) {
    return NotA(fmt::format("a whole number from {} to {}", least, most), text,
                "Write one in digits.");
  }
  return static_cast<uint64_t>(*number);
}

Result<uint64_t> ParseSize(std::string_view text) {
  return ParseMeasure({.kind = "a size",
                       .examples = "Write one like 512MiB or 2G.",
                       .units = kSizeUnits,
                       .bare_factor = 1,
                       .most = std::numeric_limits<int64_t>::max(),
                       .adds_terms = false},
                      text);
}

Result<uint64_t> ParsePercentage(std::string_view text, uint64_t whole) {
  std::string_view rest = text;
  const std::optional<Amount> number = TakeNumber(rest);
  if (!number || rest != "%" || std::isnan(*number) || *number > 100) {
    return NotA("a percentage", text, "Write one from 0% to 100%.");
  }
  return static_cast<uint64_t>(*number * whole / 100);
}

Result<Duration> ParseDuration(std::string_view text) {
  constexpr Duration kLongest = std::chrono::years(10);
  return ParseMeasure({.kind = "a time",
                       .examples = "Write one like 250ms, 10s or 1m30s.",
                       .units = kTimeUnits,
                       .bare_factor = kSecond,
                       .most = kLongest.count(),
                       .adds_terms = true},
                      text)
      .map(DurationFromMicros);
}

std::string ExactSize(uint64_t bytes) {
  return InLargestWholeUnit(bytes, kSizeUnits);
}

std::string ExactDuration(Duration duration) {
  return InLargestWholeUnit(duration.count(), kTimeUnits);
}

}  // namespace tensorlease::daemon
