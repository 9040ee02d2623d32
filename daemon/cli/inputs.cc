#include "cli/inputs.h"

#include <algorithm>
#include <boost/json.hpp>
#include <charconv>
#include <filesystem>
#include <utility>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"
#include "cli/npy.h"
#include "cli/settings.h"
#include "config/read_file.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

namespace json = boost::json;

Result<InputArgument> MatchInput(const std::string& argument, const v1::ModelInfo& model) {
  const v1::TensorSpec* longest = nullptr;
  std::vector<std::string> names;
  for (const v1::TensorSpec& spec : model.inputs()) {
    names.push_back(spec.name());
    const bool is_longer = longest == nullptr || spec.name().size() > longest->name().size();
    if (is_longer && argument.starts_with(spec.name() + '=')) {
      longest = &spec;
    }
  }
  if (longest != nullptr) {
    return InputArgument{*longest, argument.substr(longest->name().size() + 1)};
  }
  const std::string name = argument.substr(0, argument.find('='));
  if (name == argument) {
    return Mistake(
        "{} is not NAME=FILE or NAME=VALUE. Write one like {}, and put a value with "
        "spaces in quotes.",
        Quoted(argument), Quoted((names.empty() ? "NAME" : names.front()) + "=file.npy"));
  }
  return Mistake("model {} has no input {}. {}", Quoted(model.name()), Quoted(name),
                 SuggestSpelling(name, names));
}

template <typename T>
std::optional<ExactNumber> ParseDecimal(std::string_view word) {
  T value = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  return error == std::errc() && end == word.end() ? std::optional(value) : std::nullopt;
}

// Takes all that outputs are printed as: true, false, nan and inf too.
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
    return Mistake("the model takes {}, which cannot hold {}.", DataTypeName(type->datatype),
                   Quoted(word));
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
                   FormatShape(ShapeOf(tensor)));
  }
  if (is_element && !part.is_string()) {
    return Mistake("the model takes text, so put {} in double quotes.",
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

// Reads 3, 0.5, true, [[1, 2], [3, 4]], ["a", "b"] or text as an unnamed tensor. It has the shape
// of the lists, or no dimensions if there is none.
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

// Whether the text names a file, or was probably meant to.
bool IsMeantAsFile(const InputArgument& input) {
  namespace fs = std::filesystem;
  fs::path path = input.text;
  std::error_code ignored;
  if (input.text == "-" || (fs::exists(path, ignored) && !fs::is_directory(path, ignored))) {
    return true;
  }
  if (input.text.starts_with('[')) {
    return false;
  }
  if (const NumberType* type = FindNumberType(input.spec.datatype())) {
    return !ParseElement(input.text, *type);
  }
  const std::string ending = Lowercase(path.extension().string());
  const bool is_one_word = input.text.find_first_of(" \t\n") == std::string::npos;
  return ending == ".npy" || ending == ".npz" ||
         (is_one_word && (fs::is_directory(path.parent_path(), ignored) ||
                          fs::exists(path.replace_extension(".npy"), ignored)));
}

Result<v1::Tensor> ReadArray(const InputArgument& input) {
  const bool is_text = input.spec.datatype() == v1::DATA_TYPE_BYTES;
  const char* advice = is_text ? R"(To send it as text, put it in a list: '["text"]'.)"
                               : "A value is written like 3, 0.5, true or '[1, 2, 3]'.";
  const Result<std::string> file = ReadFile(input.text, [](const std::string& start) {
    return start.size() >= kNpyMagic.size() && !start.starts_with(kNpyMagic);
  });
  if (!file) {
    return Mistake("{}. {}", file.error().message(), advice);
  }
  Result<v1::Tensor> tensor = ParseNpy(*file);
  if (!tensor && is_text && !file->starts_with(kNpyMagic)) {
    return Mistake("{} {}", tensor.error().message(), advice);
  }
  RETURN_IF_ERROR(tensor);
  RETURN_IF_ERROR(ConvertExactly(*tensor, input.spec.datatype()));
  return tensor;
}

// Adds dimensions of 1 if the tensor then fits: in front, which makes it a batch of one, or else
// behind, where the model fixes them. Otherwise it stays, so that the refusal quotes it as given.
void AddMissingDimensions(v1::Tensor& tensor, const v1::TensorSpec& spec) {
  const Shape given = ShapeOf(tensor);
  const Shape wanted = ShapeOf(spec);
  if (given.size() >= wanted.size()) {
    return;
  }
  const size_t missing = wanted.size() - given.size();
  const auto fits = [&](const std::vector<int64_t>& shape) {
    return std::ranges::equal(
        shape, wanted, [](int64_t size, int64_t model) { return model == -1 || model == size; });
  };
  std::vector<int64_t> shape(wanted.size(), 1);
  std::ranges::copy(given, shape.begin() + missing);
  if (!fits(shape) && std::ranges::count(wanted.last(missing), -1) == 0) {
    std::ranges::rotate(shape, shape.begin() + missing);
  }
  if (fits(shape)) {
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  }
}

// Refuses the pairs of types for which a conversion would be a guess.
Result<> CheckConvertible(const NumberType* from, const NumberType* to, v1::DataType wanted) {
  if (from == nullptr || to == nullptr) {
    return Mistake("it holds {}, but the model takes {}.",
                   from == nullptr ? "strings" : from->numpy_name, DataTypeName(wanted));
  }
  if (from->datatype == v1::DATA_TYPE_BF16) {
    return Mistake("it holds raw bytes ('V2'), but the model takes {}. Save it as {}.",
                   DataTypeName(wanted), to->numpy_name);
  }
  const bool may_be_bits =
      from->datatype == v1::DATA_TYPE_UINT16 || from->datatype == v1::DATA_TYPE_INT16;
  if (wanted == v1::DATA_TYPE_BF16 && may_be_bits) {
    return Mistake(
        "it holds {}, which for BF16 may mean values or bit patterns. Save values as "
        "float32, and bit patterns as array.view('V2').",
        from->numpy_name);
  }
  return {};
}

}  // namespace

Result<std::vector<InputArgument>> MatchInputs(const std::vector<std::string>& arguments,
                                               const v1::ModelInfo& model) {
  std::vector<InputArgument> inputs;
  for (const std::string& argument : arguments) {
    ASSIGN_OR_RETURN(input, MatchInput(argument, model));
    inputs.push_back(input);
  }
  for (const v1::TensorSpec& spec : model.inputs()) {
    const auto given = std::ranges::count_if(
        inputs, [&](const InputArgument& input) { return input.spec.name() == spec.name(); });
    if (given > 1) {
      return Mistake("input {} is given twice.", Quoted(spec.name()));
    }
    if (given == 0 && !spec.optional()) {
      return Mistake("model {} needs the input {}, {} {}. Add {} or {}.", Quoted(model.name()),
                     Quoted(spec.name()), DataTypeName(spec.datatype()), FormatShape(ShapeOf(spec)),
                     Quoted(spec.name() + "=file.npy"), Quoted(spec.name() + "=VALUE"));
    }
  }
  if (std::ranges::count(inputs, "-", &InputArgument::text) > 1) {
    return Mistake("only one input can come from standard input ('-').");
  }
  return inputs;
}

Result<> ConvertExactly(v1::Tensor& tensor, v1::DataType wanted) {
  if (tensor.datatype() == wanted || tensor.data().empty()) {
    tensor.set_datatype(wanted);
    return {};
  }
  const NumberType* from = FindNumberType(tensor.datatype());
  const NumberType* to = FindNumberType(wanted);
  RETURN_IF_ERROR(CheckConvertible(from, to, wanted));
  const uint64_t from_size = ElementSize(from->datatype);
  const uint64_t to_size = ElementSize(wanted);
  const uint64_t count = tensor.data().size() / from_size;
  std::string data(count * to_size, '\0');
  for (uint64_t position = 0; position < count; ++position) {
    const ExactNumber value = from->load(&tensor.data()[position * from_size]);
    if (!to->store(value, &data[position * to_size])) {
      return Mistake(
          "it holds {}, and the model takes {}, which cannot hold {} (element {}) exactly. "
          "If values may change, convert it to {} first.",
          from->numpy_name, DataTypeName(wanted), from->format(value),
          FormatIndex(ShapeOf(tensor), position), to->numpy_name);
    }
  }
  tensor.set_data(std::move(data));
  tensor.set_datatype(wanted);
  return {};
}

Result<v1::Tensor> LoadInput(const InputArgument& input) {
  const bool is_file = IsMeantAsFile(input);
  Result<v1::Tensor> tensor =
      is_file ? ReadArray(input) : ParseLiteralTensor(input.text, input.spec.datatype());
  if (!tensor) {
    constexpr size_t kMostQuoted = 256;
    return Blame(Abridged(input.spec.name() + '=' + input.text, kMostQuoted), tensor);
  }
  tensor->set_name(input.spec.name());
  // A file states its shape, but Triton has no tensors without dimensions.
  if (!is_file || tensor->shape().empty()) {
    AddMissingDimensions(*tensor, input.spec);
  }
  return tensor;
}

}  // namespace tensorlease::daemon
