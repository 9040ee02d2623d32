#include "config/quantity.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "base/text.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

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

// Takes `length` bytes off the front, and the spaces after them.
void Skip(std::string_view& text, size_t length) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t", length), text.size()));
}

Failure NotA(std::string_view kind, std::string_view text, std::string_view advice) {
  if (text.starts_with('-')) {
    advice = "It cannot be negative.";
  } else if (text.find(',') != std::string_view::npos) {
    advice = "A comma is ambiguous: write 4096 or 1.5.";
  }
  return Fail(v1::REASON_INVALID_REQUEST, "{} is not {}. {}", Quoted(text), kind, advice);
}

// Sizes and times share one reader. CLI11's rounds a size with a fraction to six digits, and absl's
// knows no days, spaces or spelled-out units.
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
  // Its mantissa holds every 64-bit integer.
  long double total = 0;
  for (bool first = true; first || !rest.empty(); first = false) {
    long double number = 0;
    const auto read = std::from_chars(rest.begin(), rest.end(), number, std::chars_format::fixed);
    if (read.ec != std::errc() || !std::isfinite(number) || number < 0 ||
        (!first && !measure.adds_terms)) {
      return NotA(measure.kind, text, measure.examples);
    }
    Skip(rest, read.ptr - rest.begin());
    const std::string_view word = rest.substr(0, rest.find_first_of("0123456789., \t"));
    auto factor = first && rest.empty() ? measure.bare_factor : FindFactor(measure, word, text);
    RETURN_IF_ERROR(factor);
    Skip(rest, word.size());
    total += number * *factor;
  }
  // Rounding down to 0 would change the meaning: it often stands for "no limit".
  total = total > 0 && total < 1 ? 1 : std::round(total);
  if (total > measure.most) {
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
  uint64_t number = 0;
  if (!absl::SimpleAtoi(std::string(text), &number) || number < least || number > most) {
    return NotA(fmt::format("a whole number from {} to {}", least, most), text,
                "Write one in digits.");
  }
  return number;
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
  double number = 0;
  if (!text.ends_with('%') || !absl::SimpleAtod(std::string(text, 0, text.size() - 1), &number) ||
      std::isnan(number) || number < 0 || number > 100) {
    return NotA("a percentage", text, "Write one from 0% to 100%.");
  }
  return static_cast<uint64_t>(number * static_cast<double>(whole) / 100);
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
