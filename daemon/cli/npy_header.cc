#include "cli/npy_header.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "base/text.h"
#include "cli/elements.h"

namespace tensorlease::daemon {
namespace {

// NumPy's own limit.
constexpr size_t kMostDimensions = 64;

// Reads the little of Python's syntax that a header holds.
class Literal {
 public:
  explicit Literal(std::string_view text) : rest_(text) {}

  std::string_view Rest() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_;
  }

  bool Take(std::string_view token) {
    const bool found = Rest().starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  bool TakeString(std::string& text) {
    for (const std::string_view quote : {"'", "\""}) {
      if (Take(quote)) {
        text = rest_.substr(0, rest_.find(quote));
        rest_.remove_prefix(text.size());
        return Take(quote);
      }
    }
    return false;
  }

  bool TakeBool(bool& flag) {
    flag = Take("True");
    return flag || Take("False");
  }

  bool TakeShape(std::vector<int64_t>& shape) {
    return TakeList("(", ")", [&] {
      return shape.size() < kMostDimensions && TakeDimension(shape.emplace_back());
    });
  }

  // Items between brackets, with commas between them and perhaps after the last.
  template <typename TakeItem>
  bool TakeList(std::string_view open, std::string_view close, TakeItem take_item) {
    if (!Take(open)) {
      return false;
    }
    while (!Take(close)) {
      if (!take_item() || !(Take(",") || Rest().starts_with(close))) {
        return false;
      }
    }
    return true;
  }

 private:
  bool TakeDimension(int64_t& dimension) {
    const std::string_view digits = Rest();
    const auto parsed = std::from_chars(digits.begin(), digits.end(), dimension);
    rest_.remove_prefix(parsed.ptr - digits.begin());
    // Python 2 wrote long integers so.
    Take("L");
    return parsed.ec == std::errc() && dimension >= 0;
  }

  std::string_view rest_;
};

Result<NpyHeader> ParseDictionary(std::string_view text) {
  Literal literal(text);
  NpyHeader header;
  std::set<std::string> keys;
  bool structured = false;
  const auto take_entry = [&] {
    std::string key;
    if (!literal.TakeString(key) || !literal.Take(":") || !keys.insert(key).second) {
      return false;
    }
    if (key == "descr") {
      structured = literal.Take("[");
      return !structured && literal.TakeString(header.descr);
    }
    if (key == "shape") {
      return literal.TakeShape(header.shape);
    }
    return key == "fortran_order" && literal.TakeBool(header.fortran_order);
  };
  if (literal.TakeList("{", "}", take_entry) && keys.size() == 3 && literal.Rest().empty()) {
    return header;
  }
  if (structured) {
    return Fail(kBadFile,
                "it holds a structured array, and a tensor has one type. Save each field to a "
                "file of its own, as array['field'].");
  }
  return Fail(kBadFile, "its header is damaged: {}. Save it again with numpy.save.",
              Quoted(text.substr(0, text.find_last_not_of(" \n") + 1)));
}

Failure NotNpy(std::string_view file) {
  if (file.empty()) {
    return Fail(kBadFile, "it is empty. Save an array there with numpy.save.");
  }
  if (file.starts_with("PK\x03\x04") || file.starts_with("PK\x05\x06")) {
    return Fail(kBadFile,
                "it is a zip archive, such as .npz, not a .npy file. Take one array out of it with "
                "`unzip FILE NAME.npy`.");
  }
  if (file.starts_with("\x1f\x8b")) {
    return Fail(kBadFile, "it is compressed with gzip. Unpack it with gunzip.");
  }
  return Fail(kBadFile, "it is not a .npy file: it starts with {}. Write one with numpy.save.",
              Quoted(file.substr(0, 16)));
}

Result<std::string_view> TakeBytes(std::string_view& file, size_t count) {
  if (file.size() < count) {
    return Fail(kBadFile, "it is truncated: it ends within its header. Copy or save it again.");
  }
  const std::string_view taken = file.substr(0, count);
  file.remove_prefix(count);
  return taken;
}

}  // namespace

Result<NpyHeader> TakeNpyHeader(std::string_view& file) {
  if (file.empty() || !kNpyMagic.starts_with(file.substr(0, kNpyMagic.size()))) {
    return NotNpy(file);
  }
  auto preamble = TakeBytes(file, kNpyMagic.size() + 2);
  RETURN_IF_ERROR(preamble);
  const auto major = static_cast<uint8_t>((*preamble)[kNpyMagic.size()]);
  const auto minor = static_cast<uint8_t>(preamble->back());
  if (major < 1 || major > 3 || minor != 0) {
    return Fail(kBadFile, "it has version {}.{} of the .npy format; 1.0, 2.0 and 3.0 are known.",
                major, minor);
  }
  auto length = TakeBytes(file, major == 1 ? 2 : 4);
  RETURN_IF_ERROR(length);
  return TakeBytes(file, LoadUnsigned(*length)).and_then(ParseDictionary);
}

std::string FormatNpyHeader(const NpyHeader& header) {
  std::string text =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': ({}{}), }}", header.descr,
                  header.fortran_order ? "True" : "False", fmt::join(header.shape, ", "),
                  header.shape.size() == 1 ? "," : "");
  std::string bytes(kNpyMagic);
  bytes += {1, 0};
  // The elements start at a multiple of 64, so that the file can be mapped.
  constexpr size_t kAlignment = 64;
  constexpr size_t kLengthSize = 2;
  text.append(kAlignment - 1 - ((bytes.size() + kLengthSize + text.size()) % kAlignment), ' ');
  text += '\n';
  AppendUnsigned(text.size(), kLengthSize, bytes);
  return bytes + text;
}

}  // namespace tensorlease::daemon
