#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/time/time.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <CLI/Error.hpp>
#include <CLI/Validators.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/text.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

Failure NotA(std::string_view kind, std::string_view text, std::string_view advice) {
  if (text.starts_with('-')) {
    advice = "It cannot be negative.";
  } else if (text.find(',') != std::string_view::npos) {
    advice = "A comma is ambiguous: write 4096 or 1.5.";
  }
  return Mistake("{} is not {}. {}", Quoted(text), kind, advice);
}

// 0 if it is not a unit. CLI11 reads G as it reads GB, so it is told which kind this is.
uint64_t BytesInUnit(const std::string& unit) {
  std::string bytes = "1" + unit;
  try {
    CLI::AsSizeValue(/*kb_is_1000=*/unit.ends_with('b'))(bytes);
  } catch (const CLI::ValidationError&) {
    return 0;
  }
  return std::ranges::all_of(unit, absl::ascii_isalpha) ? std::stoull(bytes) : 0;
}

// absl knows no spaces, capitals, spelled-out units, days or bare numbers.
std::string InTermsOfAbsl(std::string_view text) {
  std::string terms;
  std::istringstream words(Lowercase(text));
  for (std::string word; words >> word;) {
    // "1 5s" must not become 15 seconds.
    const bool joins =
        terms.empty() || absl::ascii_isalpha(terms.back()) || absl::ascii_isalpha(word.front());
    terms += joins ? word : " " + word;
  }
  // A name that is part of another comes after it.
  const std::initializer_list<std::pair<std::string, const char*>> names = {
      {"microsecond", "us"}, {"millisecond", "ms"}, {"second", "s"}, {"sec", "s"},
      {"minute", "m"},       {"min", "m"},          {"hour", "h"},   {"hr", "h"},
      {"day", "d"},          {"µs", "us"},          {"μs", "us"}};
  for (const auto& [name, unit] : names) {
    absl::StrReplaceAll({{name + "s", unit}, {name, unit}}, &terms);
  }
  const size_t unit = terms.find_first_not_of("0123456789.");
  if (unit == std::string::npos) {
    return terms + "s";
  }
  double days = 0;
  const bool has_days = terms[unit] == 'd' && absl::SimpleAtod(terms.substr(0, unit), &days);
  return has_days ? fmt::format("{:f}s{}", days * 24 * 60 * 60, terms.substr(unit + 1)) : terms;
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
  // CLI11 would refuse a fraction, and read 010 as 8. This type holds every 64-bit integer.
  long double number = 0;
  const auto read = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  std::string unit = Lowercase({read.ptr, text.end()});
  absl::StripLeadingAsciiWhitespace(&unit);
  const uint64_t factor = unit == "byte" || unit == "bytes" ? 1 : BytesInUnit(unit);
  if (read.ec != std::errc() || !std::isfinite(number) || number < 0 || factor == 0) {
    return NotA("a size", text,
                "Write one like 512MiB or 2G, in B, KiB, MiB, GiB, TiB, kB, MB, GB or TB.");
  }
  const long double bytes = number * factor;
  if (std::round(bytes) > INT64_MAX) {
    return Mistake("{} is too large for a size.", Quoted(text));
  }
  // Rounding down to 0 would change the meaning: it often stands for "no limit".
  return static_cast<uint64_t>(bytes < 1 ? std::ceil(bytes) : std::round(bytes));
}

Result<uint64_t> ParsePercentage(std::string_view text, uint64_t whole) {
  double number = 0;
  if (!text.ends_with('%') || !absl::SimpleAtod(std::string(text, 0, text.size() - 1), &number) ||
      std::isnan(number) || number < 0 || number > 100) {
    return NotA("a percentage", text, "Write one from 0% to 100%.");
  }
  return static_cast<uint64_t>(number * static_cast<double>(whole) / 100);
}

Result<uint64_t> ParseHostMemory(std::string_view text) {
  if (!text.ends_with('%')) {
    return ParseSize(text);
  }
  const uint64_t page_size = sysconf(_SC_PAGESIZE);
  struct statvfs shm = {};
  // Only RAM bounds a tmpfs that was mounted with no size.
  const bool has_size = statvfs("/dev/shm", &shm) == 0 && shm.f_blocks > 0;
  const uint64_t all = has_size ? shm.f_blocks * shm.f_frsize / page_size : sysconf(_SC_PHYS_PAGES);
  ASSIGN_OR_RETURN(pages, ParsePercentage(text, all));
  return pages * page_size;
}

Result<Duration> ParseDuration(std::string_view text) {
  absl::Duration time;
  if (text.starts_with('-') || !absl::ParseDuration(InTermsOfAbsl(text), &time) ||
      time < absl::ZeroDuration()) {
    return NotA("a time", text, "Write one like 250ms, 10s or 1m30s, in us, ms, s, m, h or d.");
  }
  if (time > absl::FromChrono(std::chrono::seconds(std::chrono::years(10)))) {
    return Mistake("{} is too large for a time.", Quoted(text));
  }
  // Round up, since 0 often stands for "no limit".
  return absl::ToChronoMicroseconds(absl::Ceil(time, absl::Microseconds(1)));
}

std::string ExactSize(uint64_t bytes) {
  const std::string rounded = absl::StrReplaceAll(FormatBytes(bytes), {{" ", ""}});
  return bytes > 0 && ParseSize(rounded) == bytes ? rounded : std::to_string(bytes);
}

std::string ExactDuration(Duration duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

}  // namespace tensorlease::daemon
