#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <boost/json.hpp>
#include <boost/locale/utf.hpp>
#include <iterator>
#include <vector>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"
#include "cli/npy.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

namespace utf = boost::locale::utf;

constexpr size_t kCodePointSize = 4;

struct NpyHeader {
  std::string descr;
  bool fortran_order;
  std::vector<int64_t> shape;
};

// How the file stores one element.
struct Item {
  v1::DataType datatype;
  uint64_t size;
  // The bytes that the byte order applies to at once: a number's, or a character's.
  size_t word_size;
  bool big_endian;
};

std::optional<NpyHeader> ParseLiteral(std::string_view literal) {
  namespace json = boost::json;
  // After these replacements the header is valid JSON. Python 2 wrote an L after a long integer.
  const std::string text = absl::StrReplaceAll(
      std::string(literal),
      {{"'", "\""}, {"(", "["}, {")", "]"}, {"True", "true"}, {"False", "false"}, {"L", ""}});
  try {
    const json::value fields = json::parse(text, {}, {.allow_trailing_commas = true});
    const NpyHeader header = {json::value_to<std::string>(fields.at("descr")),
                              fields.at("fortran_order").as_bool(),
                              json::value_to<std::vector<int64_t>>(fields.at("shape"))};
    // NumPy's own limit.
    constexpr size_t kMostDimensions = 64;
    const bool is_valid = fields.as_object().size() == 3 &&
                          header.shape.size() <= kMostDimensions &&
                          std::ranges::all_of(header.shape, [](int64_t size) { return size >= 0; });
    return is_valid ? std::optional(header) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Failure NotNpy(std::string_view file) {
  if (file.empty()) {
    return Mistake("it is empty. Save an array there with numpy.save.");
  }
  if (file.starts_with("PK\x03\x04") || file.starts_with("PK\x05\x06")) {
    return Mistake(
        "it is a zip archive, such as .npz, not a .npy file. Take one array out of it with "
        "`unzip FILE NAME.npy`.");
  }
  if (file.starts_with("\x1f\x8b")) {
    return Mistake("it is compressed with gzip. Unpack it with gunzip.");
  }
  return Mistake("it is not a .npy file: it starts with {}. Write one with numpy.save.",
                 Quoted(file.substr(0, 16)));
}

// Takes the header off the front of `file`.
Result<NpyHeader> TakeHeader(std::string_view& file) {
  if (file.empty() || !kNpyMagic.starts_with(file.substr(0, kNpyMagic.size()))) {
    return NotNpy(file);
  }
  const Failure truncated =
      Mistake("it is truncated: it ends within its header. Copy or save it again.");
  if (file.size() < kNpyMagic.size() + 2) {
    return truncated;
  }
  const auto major = static_cast<uint8_t>(file[kNpyMagic.size()]);
  const auto minor = static_cast<uint8_t>(file[kNpyMagic.size() + 1]);
  if (major < 1 || major > 3 || minor != 0) {
    return Mistake("it has version {}.{} of the .npy format; 1.0, 2.0 and 3.0 are known.", major,
                   minor);
  }
  file.remove_prefix(kNpyMagic.size() + 2);
  const size_t length_size = major == 1 ? 2 : 4;
  const size_t length = LoadUnsigned(file.substr(0, length_size));
  if (file.size() < length_size + length) {
    return truncated;
  }
  const std::string_view literal = file.substr(length_size, length);
  file.remove_prefix(length_size + length);
  if (literal.find("'descr': [") != std::string_view::npos) {
    return Mistake(
        "it holds a structured array, and a tensor has one type. Save each field to a "
        "file of its own, as array['field'].");
  }
  if (const std::optional<NpyHeader> header = ParseLiteral(literal)) {
    return *header;
  }
  return Mistake("its header is damaged: {}. Save it again with numpy.save.",
                 Quoted(literal.substr(0, literal.find_last_not_of(" \n") + 1)));
}

std::string_view AdviceOnKind(char kind) {
  switch (kind) {
    case 'O':
      return "pickled Python objects, which only Python can read. Give the array a plain type "
             "first: for strings, numpy.array(array.tolist()).";
    case 'c':
      return "complex numbers, for which Triton has no type. Save the real and imaginary parts.";
    case 'M':
    case 'm':
      return "dates or times, for which Triton has no type. Save array.astype('int64').";
    case 'f':
      return "floats of a width for which Triton has no type. Save array.astype('float64').";
    default:
      return "elements for which Triton has no type.";
  }
}

Result<Item> ParseDescr(std::string_view descr) {
  const bool big_endian = descr.starts_with('>');
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (const NumberType* type = FindNumberType(code)) {
    const uint64_t size = ElementSize(type->datatype);
    return Item{type->datatype, size, size, big_endian};
  }
  const char kind = code.empty() ? '\0' : code.front();
  const size_t word_size = kind == 'U' ? kCodePointSize : 1;
  uint32_t length = 0;
  if ((kind == 'S' || kind == 'U') && absl::SimpleAtoi(std::string(code.substr(1)), &length) &&
      length <= INT32_MAX / word_size) {
    return Item{v1::DATA_TYPE_BYTES, length * word_size, word_size, big_endian};
  }
  return Mistake("its type is {}: {}", Quoted(descr), AdviceOnKind(kind));
}

// Gives the number of elements, once it is sure that the file holds just these.
Result<uint64_t> CountElements(const NpyHeader& header, const Item& item, size_t available) {
  // Strings of width 0 take no room in the file, so its size does not bound their number.
  constexpr uint64_t kMostEmptyStrings = 1 << 20;
  const auto count = ShapeProduct(header.shape);
  const auto needed = ShapeProduct(header.shape, item.size);
  if (!count || !needed || (item.size == 0 && *count > kMostEmptyStrings)) {
    return Mistake("its shape, {}, is too large.", FormatShape(header.shape));
  }
  if (available < *needed) {
    return Mistake(
        "it is truncated: shape {} of {} needs {} bytes, and {} are there. Copy or save it "
        "again.",
        FormatShape(header.shape), Quoted(header.descr), *needed, available);
  }
  if (available > *needed) {
    return Mistake("it has {} more bytes after its array. Save only one array to a file.",
                   available - *needed);
  }
  return *count;
}

std::string ToRowMajor(std::string_view items, const std::vector<int64_t>& shape, size_t size) {
  std::string ordered;
  ordered.reserve(items.size());
  for (uint64_t position = 0; ordered.size() < items.size(); ++position) {
    // In Fortran order the first axis varies fastest, and here the last.
    uint64_t source = 0;
    for (uint64_t rest = position, axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      source = (source * shape[axis]) + (rest % shape[axis]);
    }
    ordered += items.substr(source * size, size);
  }
  return ordered;
}

void SwapWords(std::string& items, size_t word_size) {
  for (auto word = items.begin(); word != items.end(); word += word_size) {
    std::reverse(word, word + word_size);
  }
}

std::optional<std::string> Utf32ToUtf8(std::string_view code_points) {
  std::string text;
  for (; !code_points.empty(); code_points.remove_prefix(kCodePointSize)) {
    const utf::code_point code = LoadUnsigned(code_points);
    if (!utf::is_valid_codepoint(code)) {
      return std::nullopt;
    }
    utf::utf_traits<char>::encode(code, std::back_inserter(text));
  }
  return text;
}

Result<std::string> ToStrings(std::string_view items, uint64_t count, const Item& item,
                              const std::vector<int64_t>& shape) {
  std::string data;
  for (uint64_t position = 0; position < count; ++position) {
    const std::string_view padded = items.substr(position * item.size, item.size);
    auto text = item.word_size == 1 ? std::string(padded) : Utf32ToUtf8(padded);
    if (!text) {
      return Mistake(
          "its element {} is not valid Unicode, so UTF-8 cannot hold it. Save it as bytes.",
          FormatIndex(shape, position));
    }
    text->erase(text->find_last_not_of('\0') + 1);
    AppendString(*text, data);
  }
  return data;
}

}  // namespace

Result<v1::Tensor> ParseNpy(std::string_view file) {
  auto header = TakeHeader(file);
  RETURN_IF_ERROR(header);
  auto item = ParseDescr(header->descr);
  RETURN_IF_ERROR(item);
  auto count = CountElements(*header, *item, file.size());
  RETURN_IF_ERROR(count);

  std::string data =
      header->fortran_order ? ToRowMajor(file, header->shape, item->size) : std::string(file);
  if (item->big_endian) {
    SwapWords(data, item->word_size);
  }
  if (item->datatype == v1::DATA_TYPE_BOOL) {
    std::ranges::transform(data, data.begin(), [](char byte) { return byte != 0; });
  } else if (item->datatype == v1::DATA_TYPE_BYTES) {
    auto strings = ToStrings(data, *count, *item, header->shape);
    RETURN_IF_ERROR(strings);
    data = std::move(*strings);
  }

  v1::Tensor tensor;
  tensor.set_datatype(item->datatype);
  tensor.mutable_shape()->Add(header->shape.begin(), header->shape.end());
  tensor.set_data(std::move(data));
  return tensor;
}

}  // namespace tensorlease::daemon
