#include <algorithm>
#include <boost/locale/utf.hpp>
#include <charconv>
#include <iterator>
#include <vector>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"
#include "cli/npy.h"
#include "cli/npy_header.h"

namespace tensorlease::daemon {
namespace {

namespace utf = boost::locale::utf;

constexpr size_t kCodePointSize = 4;

// How the file stores one element.
struct Item {
  v1::DataType datatype;
  uint64_t size;
  // The bytes that the byte order applies to at once: a number's, or a character's.
  size_t word_size;
  bool big_endian;
};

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
  if (kind == 'S' || kind == 'U') {
    int32_t length = 0;
    const auto parsed = std::from_chars(code.begin() + 1, code.end(), length);
    const size_t word_size = kind == 'U' ? kCodePointSize : 1;
    if (parsed.ec == std::errc() && parsed.ptr == code.end() && length >= 0 &&
        length * word_size <= INT32_MAX) {
      return Item{v1::DATA_TYPE_BYTES, length * word_size, word_size, big_endian};
    }
  }
  return Fail(kBadFile, "its type is {}: {}", Quoted(descr), AdviceOnKind(kind));
}

// Gives the number of elements, once it is sure that the file holds just these.
Result<uint64_t> CountElements(const NpyHeader& header, const Item& item, size_t available) {
  // Strings of width 0 take no room in the file, so its size does not bound their number.
  constexpr uint64_t kMostEmptyStrings = 1 << 20;
  const auto count = ShapeProduct(header.shape);
  const auto needed = ShapeProduct(header.shape, item.size);
  if (!count || !needed || (item.size == 0 && *count > kMostEmptyStrings)) {
    return Fail(kBadFile, "its shape, {}, is too large.", FormatShape(header.shape));
  }
  if (available < *needed) {
    return Fail(kBadFile,
                "it is truncated: shape {} of {} needs {} bytes, and {} are there. Copy or save it "
                "again.",
                FormatShape(header.shape), Quoted(header.descr), *needed, available);
  }
  if (available > *needed) {
    return Fail(kBadFile, "it has {} more bytes after its array. Save only one array to a file.",
                available - *needed);
  }
  return *count;
}

std::string ToRowMajor(std::string_view items, const std::vector<int64_t>& shape, size_t size) {
  // In Fortran order the first axis varies fastest.
  std::vector<size_t> strides;
  for (size_t stride = size; const int64_t dimension : shape) {
    strides.push_back(stride);
    stride *= dimension;
  }
  std::string ordered;
  ordered.reserve(items.size());
  std::vector<int64_t> index(shape.size());
  size_t offset = 0;
  while (ordered.size() < items.size()) {
    ordered += items.substr(offset, size);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) {
        break;
      }
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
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
      return Fail(kBadFile,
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
  auto header = TakeNpyHeader(file);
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
