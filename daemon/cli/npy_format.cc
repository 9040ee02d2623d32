#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "cli/elements.h"
#include "cli/npy.h"

namespace tensorlease::daemon {
namespace {

using Strings = std::vector<std::string_view>;

// A pickle of the call numpy.reshape(numpy.array(strings, "O"), shape). The comments name its
// opcodes, as Python's pickletools does.
std::string Pickle(const Strings& strings, std::span<const int64_t> shape) {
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
  const Strings strings = SplitStrings(tensor.data());
  size_t width = 1;
  bool ends_in_nul = false;
  for (const std::string_view string : strings) {
    width = std::max(width, string.size());
    ends_in_nul = ends_in_nul || string.ends_with('\0');
  }
  if (ends_in_nul || strings.size() > (tensor.data().size() + kMostPadding) / width) {
    return {
        .bytes = FormatNpyHeader("|O", Dimensions(tensor)) + Pickle(strings, Dimensions(tensor)),
        .pickled = true};
  }
  std::string bytes = FormatNpyHeader(fmt::format("|S{}", width), Dimensions(tensor));
  for (const std::string_view string : strings) {
    bytes += string;
    bytes.append(width - string.size(), '\0');
  }
  return {std::move(bytes)};
}

// A BF16 is the upper half of an FP32.
NpyFile FormatWidened(const v1::Tensor& tensor) {
  std::string bytes = FormatNpyHeader("<f4", Dimensions(tensor));
  for (size_t offset = 0; offset < tensor.data().size(); offset += 2) {
    bytes.append(2, '\0');
    bytes.append(tensor.data(), offset, 2);
  }
  return {std::move(bytes)};
}

}  // namespace

NpyFile FormatNpy(const v1::Tensor& tensor) {
  if (tensor.datatype() == v1::DATA_TYPE_BYTES) {
    return FormatStrings(tensor);
  }
  if (tensor.datatype() == v1::DATA_TYPE_BF16) {
    return FormatWidened(tensor);
  }
  const std::string_view code = FindNumberType(tensor.datatype())->npy_code;
  // Single bytes have no order.
  const char order = code.ends_with('1') ? '|' : '<';
  return {FormatNpyHeader(fmt::format("{}{}", order, code), Dimensions(tensor)) + tensor.data()};
}

std::string FormatNpyHeader(std::string_view descr, std::span<const int64_t> shape) {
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
