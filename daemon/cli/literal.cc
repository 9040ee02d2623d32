// Tensors that are written on the command line.
#include <boost/json.hpp>
#include <charconv>
#include <utility>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/inputs.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

namespace json = boost::json;

template <typename T>
std::optional<ExactNumber> ParseDecimal(std::string_view word) {
  T value = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  return error == std::errc() && end == word.end() ? std::optional(value) : std::nullopt;
}

// Boost.JSON rounds some doubles wrongly, and knows no nan or inf. So it gets numbers as strings.
std::string QuoteWords(std::string_view text) {
  std::string quoted;
  bool in_word = false;
  for (const char letter : text) {
    const bool is_word = std::string_view("[], \t\r\n").find(letter) == std::string_view::npos;
    if (std::exchange(in_word, is_word) != is_word) {
      quoted += '"';
    }
    quoted += letter;
  }
  return quoted;
}

Result<> AppendElement(std::string_view word, v1::Tensor& tensor) {
  std::string& data = *tensor.mutable_data();
  const NumberType* type = FindNumberType(tensor.datatype());
  if (type == nullptr) {
    AppendString(word, data);
    return {};
  }
  const size_t offset = data.size();
  data.resize(offset + ElementSize(type->datatype));
  const std::optional<ExactNumber> number = ParseElement(word, *type);
  if (!number || !type->store(*number, &data[offset])) {
    return Fail(v1::REASON_TENSOR_MISMATCH, "the model takes {}, which cannot hold {}.",
                DataTypeName(type->datatype), Quoted(word));
  }
  return {};
}

// `part` is what the axes before `axis` select.
Result<> AppendPart(const json::value& part, int axis, v1::Tensor& tensor) {
  const json::array* list = part.if_array();
  const bool is_element = axis == tensor.shape_size();
  if (is_element ? list != nullptr
                 : list == nullptr || std::cmp_not_equal(list->size(), tensor.shape(axis))) {
    return Mistake("its lists differ in length or depth. The first ones make the shape {}.",
                   FormatShape(Dimensions(tensor)));
  }
  if (is_element && !part.is_string()) {
    return Fail(v1::REASON_TENSOR_MISMATCH, "the model takes text, so put {} in double quotes.",
                Quoted(json::serialize(part)));
  }
  if (is_element) {
    return AppendElement(part.get_string(), tensor);
  }
  for (const json::value& inner : *list) {
    RETURN_IF_ERROR(AppendPart(inner, axis + 1, tensor));
  }
  return {};
}

}  // namespace

std::optional<ExactNumber> ParseElement(std::string_view word, const NumberType& type) {
  if (const std::string lower = Lowercase(word); lower == "true" || lower == "false") {
    return lower == "true" ? 1 : 0;
  }
  if (type.round == nullptr) {
    return ParseDecimal<ExactNumber>(word);
  }
  // Parse a double directly, because going through a wider type would round it twice.
  const std::optional<ExactNumber> number = ParseDecimal<double>(word);
  return number ? std::optional(type.round(*number)) : std::nullopt;
}

Result<v1::Tensor> ParseLiteralTensor(const std::string& text, v1::DataType datatype) {
  const bool is_text = datatype == v1::DATA_TYPE_BYTES;
  json::error_code error;
  const json::value whole = text.starts_with('[')
                                ? json::parse(is_text ? text : QuoteWords(text), error)
                                : json::value(json::string_view(text));
  if (error) {
    return Mistake("it is not a list. Write one like {}, with the single quotes for the shell.{}",
                   is_text ? R"('["a", "b"]')" : "'[1, 2, 3]'",
                   is_text ? " Text that starts with [ goes in a list too." : "");
  }
  v1::Tensor tensor;
  tensor.set_datatype(datatype);
  tensor.set_data("");
  for (const json::array* list = whole.if_array(); list != nullptr;
       list = list->empty() ? nullptr : list->front().if_array()) {
    tensor.add_shape(static_cast<int64_t>(list->size()));
  }
  RETURN_IF_ERROR(AppendPart(whole, 0, tensor));
  return tensor;
}

}  // namespace tensorlease::daemon
