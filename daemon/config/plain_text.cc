#include "config/plain_text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// UTF-16 is what Windows PowerShell writes.
std::string ToUtf8(std::string_view bytes) {
  const bool big_endian = bytes.starts_with("\xfe\xff");
  if (!big_endian && !bytes.starts_with("\xff\xfe")) {
    return std::string(bytes);
  }
  std::u16string units;
  for (; bytes.size() >= 2; bytes.remove_prefix(2)) {
    const auto high = static_cast<uint8_t>(bytes[big_endian ? 0 : 1]);
    const auto low = static_cast<uint8_t>(bytes[big_endian ? 1 : 0]);
    units += static_cast<char16_t>((high << 8) | low);
  }
  return boost::locale::conv::utf_to_utf<char>(units);
}

bool IsStrayControl(char letter) {
  return absl::ascii_iscntrl(letter) && letter != '\n' && letter != '\t';
}

}  // namespace

Result<std::string> ToPlainText(std::string_view bytes, std::string_view file) {
  std::string text = ToUtf8(bytes);
  absl::StrReplaceAll({{"\r\n", "\n"},
                       {"\r", "\n"},
                       {"\ufeff", ""},    // The BOM.
                       {"\u200b", ""},    // A zero-width space.
                       {"\u00a0", " "},   // A no-break space.
                       {"\u202f", " "}},  // A narrow one.
                      &text);
  // yaml-cpp would take some of these for the end of the file, and drop the rest unread.
  if (const auto control = std::ranges::find_if(text, IsStrayControl); control != text.end()) {
    return Fail(v1::REASON_INVALID_REQUEST,
                "{}:{}: found the control character {}. Save the file as plain UTF-8 text.",
                Printable(file), std::count(text.begin(), control, '\n') + 1,
                Quoted(std::string(1, *control)));
  }
  return text;
}

}  // namespace tensorlease::daemon
