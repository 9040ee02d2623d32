#include "base/text.h"

#include <absl/time/time.h>
#include <fmt/format.h>

#include <array>
#include <boost/locale/utf.hpp>
#include <cmath>

namespace tensorlease::daemon {
namespace {

namespace utf = boost::locale::utf;

bool IsControl(utf::code_point code) {
  const bool terminal_control = code < 0x20 || (code >= 0x7f && code <= 0x9f);
  const bool line_break_or_override = code >= 0x2028 && code <= 0x202e;
  const bool direction_isolate = code >= 0x2066 && code <= 0x2069;
  const bool unusual_space = code == 0xa0 || code == 0x200b || code == 0x202f || code == 0xfeff;
  return terminal_control || line_break_or_override || direction_isolate || unusual_space;
}

std::string Escape(std::string_view text, bool escape_controls) {
  std::string escaped;
  const auto* next = text.begin();
  while (next != text.end()) {
    const auto* start = next;
    const utf::code_point code = utf::utf_traits<char>::decode(next, text.end());
    if (code == utf::illegal || code == utf::incomplete) {
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(*start));
      next = start + 1;
    } else if (escape_controls && IsControl(code)) {
      escaped += code < 0x80 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
    } else {
      escaped.append(start, next);
    }
  }
  return escaped;
}

}  // namespace

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  while (amount >= 1024) {
    amount /= 1024;
    ++unit;
  }
  const double rounded = amount < 10 ? std::round(amount * 10) / 10 : std::round(amount);
  return fmt::format("{:g} {}", rounded, kUnits.at(unit));
}

std::string FormatDuration(Duration duration) {
  using namespace std::chrono_literals;
  constexpr std::array<std::pair<Duration, const char*>, 5> kUnits = {
      {{24h, "d"}, {1h, "h"}, {1min, "m"}, {1s, "s"}, {1ms, "ms"}}};
  for (const auto& [length, name] : kUnits) {
    // Use a unit only from two upwards, since rounding 1.9 down to 1 would mislead.
    if (duration >= 2 * length || duration == length) {
      return fmt::format("{}{}", duration / length, name);
    }
  }
  return fmt::format("{}us", duration.count());
}

std::string FormatTimeout(Duration timeout) {
  const double unit =
      std::pow(10, std::floor(std::log10(std::max<double>(timeout.count(), 100))) - 2);
  return absl::FormatDuration(
      absl::Microseconds(std::round(static_cast<double>(timeout.count()) / unit) * unit));
}

std::string Count(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string ServerWithVersion(const std::string& other_server, const std::string& version) {
  return (other_server.empty() ? "Triton" : other_server) + (version.empty() ? "" : " " + version);
}

std::string FormatShape(std::span<const int64_t> shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

std::string Printable(std::string_view text) {
  return Escape(text, /*escape_controls=*/true);
}

std::string Quoted(std::string_view name) {
  constexpr size_t kLongest = 128;
  return fmt::format("'{}'", Printable(Abridged(name, kLongest)));
}

std::string Abridged(std::string_view text, size_t most_bytes) {
  constexpr std::string_view kMore = "...";
  if (text.size() <= most_bytes) {
    return std::string(text);
  }
  size_t kept = most_bytes - kMore.size();
  while (kept > 0 && utf::utf_traits<char>::is_trail(text[kept])) {
    --kept;
  }
  return fmt::format("{}{}", text.substr(0, kept), kMore);
}

std::string ValidUtf8(std::string text) {
  const auto is_ascii = [](char byte) { return static_cast<unsigned char>(byte) < 0x80; };
  if (std::ranges::all_of(text, is_ascii)) {
    return text;
  }
  return Escape(text, /*escape_controls=*/false);
}

}  // namespace tensorlease::daemon
