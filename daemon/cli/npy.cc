#include "cli/npy.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <boost/json.hpp>
#include <boost/locale/encoding_utf.hpp>
#include <cstring>
#include <utility>
#include <vector>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

// What the header says of the elements that follow it.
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
};

Result<NpyHeader> ParseLiteral(const std::string& literal) {
  namespace json = boost::json;
  // NumPy's own limit.
  constexpr size_t kMostDimensions = 64;
  if (literal.find("'descr': [") != std::string::npos) {
    return Mistake(
        "it holds a structured array, and a tensor has one type. Save each field to a "
        "file of its own, as array['field'].");
  }
  const Failure damaged = Mistake("its header is damaged: {}. Save it again with numpy.save.",
                                  Quoted(literal.substr(0, literal.find_last_not_of(" \n") + 1)));
  // After these replacements the header is valid JSON. Python 2 wrote an L after a long integer.
  const std::string text = absl::StrReplaceAll(
      literal,
      {{"'", "\""}, {"(", "["}, {")", "]"}, {"True", "true"}, {"False", "false"}, {"L", ""}});
  try {
    const json::value fields = json::parse(text, {}, {.allow_trailing_commas = true});
    const NpyHeader header = {json::value_to<std::string>(fields.at("descr")),
                              fields.at("fortran_order").as_bool(),
                              json::value_to<std::vector<int64_t>>(fields.at("shape"))};
    const bool is_valid = fields.as_object().size() == 3 &&
                          header.shape.size() <= kMostDimensions &&
                          std::ranges::all_of(header.shape, [](int64_t size) { return size >= 0; });
    return is_valid ? Result<NpyHeader>(header) : damaged;
  } catch (const std::exception&) {
    return damaged;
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
  const auto take = [&file](size_t size) -> Result<std::string> {
    if (file.size() < size) {
      return Mistake("it is truncated: it ends within its header. Copy or save it again.");
    }
    std::string taken(file.substr(0, size));
    file.remove_prefix(size);
    return taken;
  };
  ASSIGN_OR_RETURN(start, take(kNpyMagic.size() + 2));
  const auto major = static_cast<uint8_t>(start[kNpyMagic.size()]);
  const auto minor = static_cast<uint8_t>(start.back());
  if (major < 1 || major > 3 || minor != 0) {
    return Mistake("it has version {}.{} of the .npy format; 1.0, 2.0 and 3.0 are known.", major,
                   minor);
  }
  ASSIGN_OR_RETURN(length, take(major == 1 ? 2 : 4));
  return take(LoadUnsigned(length)).and_then(ParseLiteral);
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
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (const NumberType* type = FindNumberType(code)) {
    const uint64_t size = ElementSize(type->datatype);
    return Item{type->datatype, size, size};
  }
  const char kind = code.empty() ? '\0' : code.front();
  const size_t word_size = kind == 'U' ? sizeof(char32_t) : 1;
  uint32_t length = 0;
  if ((kind == 'S' || kind == 'U') && absl::SimpleAtoi(std::string(code.substr(1)), &length) &&
      length <= INT32_MAX / word_size) {
    return Item{v1::DATA_TYPE_BYTES, length * word_size, word_size};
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

std::string ToRowMajor(std::string_view items, Shape shape, size_t size) {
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

// From strings of a fixed width, padded with NULs, to the elements of a BYTES tensor.
Result<std::string> ToStrings(std::string_view items, uint64_t count, const Item& item,
                              Shape shape) {
  namespace conv = boost::locale::conv;
  std::string data;
  uint64_t position = 0;
  try {
    for (; position < count; ++position) {
      std::string text(items, position * item.size, item.size);
      if (item.word_size > 1) {
        std::u32string code_points(text.size() / item.word_size, 0);
        std::memcpy(code_points.data(), text.data(), text.size());
        text = conv::utf_to_utf<char>(code_points, conv::stop);
      }
      AppendString(text.erase(text.find_last_not_of('\0') + 1), data);
    }
    return data;
  } catch (const conv::conversion_error&) {
    return Mistake(
        "its element {} is not valid Unicode, so UTF-8 cannot hold it. Save it as bytes.",
        FormatIndex(shape, position));
  }
}

// A pickle of the call numpy.reshape(numpy.array(strings, "O"), shape). The comments name its
// opcodes, as Python's pickletools does.
std::string Pickle(const std::vector<std::string_view>& strings, Shape shape) {
  std::string pickle = "\x80\x03";                // PROTO 3
  pickle += "cnumpy\nreshape\ncnumpy\narray\n(";  // GLOBAL, GLOBAL, MARK
  for (const std::string_view string : strings) {
    pickle += 'B';  // BINBYTES
    AppendString(string, pickle);
  }
  pickle += "lVO\n\x86R(";  // LIST, UNICODE, TUPLE2, REDUCE, MARK
  for (const int64_t dimension : shape) {
    pickle += fmt::format("I{}\n", dimension);  // INT
  }
  return pickle + "t\x86R.";  // TUPLE, TUPLE2, REDUCE, STOP
}

NpyFile FormatStrings(const v1::Tensor& tensor) {
  constexpr size_t kMostPadding = size_t{256} << 20;
  std::string_view data = tensor.data();
  const std::vector<std::string_view> strings = TakeStrings(data);
  size_t width = 1;
  bool ends_in_nul = false;
  for (const std::string_view string : strings) {
    width = std::max(width, string.size());
    ends_in_nul = ends_in_nul || string.ends_with('\0');
  }
  if (ends_in_nul || strings.size() > (tensor.data().size() + kMostPadding) / width) {
    return {.bytes = FormatNpyHeader("|O", ShapeOf(tensor)) + Pickle(strings, ShapeOf(tensor)),
            .pickled = true};
  }
  std::string bytes = FormatNpyHeader(fmt::format("|S{}", width), ShapeOf(tensor));
  for (const std::string_view string : strings) {
    bytes += string;
    bytes.append(width - string.size(), '\0');
  }
  return {std::move(bytes)};
}

}  // namespace

Result<v1::Tensor> ParseNpy(std::string_view file) {
  ASSIGN_OR_RETURN(header, TakeHeader(file));
  ASSIGN_OR_RETURN(item, ParseDescr(header.descr));
  ASSIGN_OR_RETURN(count, CountElements(header, item, file.size()));
  v1::Tensor tensor;
  tensor.set_datatype(item.datatype);
  tensor.mutable_shape()->Add(header.shape.begin(), header.shape.end());
  std::string& data = *tensor.mutable_data();
  data = header.fortran_order ? ToRowMajor(file, header.shape, item.size) : std::string(file);
  if (header.descr.starts_with('>')) {
    for (auto word = data.begin(); word != data.end(); word += item.word_size) {
      std::reverse(word, word + item.word_size);
    }
  }
  if (item.datatype == v1::DATA_TYPE_BOOL) {
    std::ranges::transform(data, data.begin(), [](char byte) { return byte != 0; });
  } else if (item.datatype == v1::DATA_TYPE_BYTES) {
    ASSIGN_OR_RETURN(strings, ToStrings(data, count, item, header.shape));
    data = std::move(strings);
  }
  return tensor;
}

NpyFile FormatNpy(const v1::Tensor& tensor) {
  if (tensor.datatype() == v1::DATA_TYPE_BYTES) {
    return FormatStrings(tensor);
  }
  if (tensor.datatype() == v1::DATA_TYPE_BF16) {
    // A BF16 is the upper half of an FP32.
    std::string bytes = FormatNpyHeader("<f4", ShapeOf(tensor));
    for (size_t offset = 0; offset < tensor.data().size(); offset += 2) {
      bytes.append(2, '\0').append(tensor.data(), offset, 2);
    }
    return {std::move(bytes)};
  }
  const std::string_view code = FindNumberType(tensor.datatype())->npy_code;
  // Single bytes have no order.
  const char order = code.ends_with('1') ? '|' : '<';
  return {FormatNpyHeader(fmt::format("{}{}", order, code), ShapeOf(tensor)) + tensor.data()};
}

std::string FormatNpyHeader(std::string_view descr, Shape shape) {
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 descr, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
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
