#include "cli/inputs.h"

#include <algorithm>
#include <filesystem>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/npy.h"
#include "cli/settings.h"
#include "config/read_file.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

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
  return Fail(v1::REASON_TENSOR_UNKNOWN, "model {} has no input {}. {}", Quoted(model.name()),
              Quoted(name), SuggestSpelling(name, names));
}

bool IsNotNpy(std::string_view start) {
  return start.size() >= kNpyMagic.size() && !start.starts_with(kNpyMagic);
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
  const Result<std::string> file = ReadFile(input.text, IsNotNpy);
  if (!file) {
    return Fail(file.error().reason(), "{}. {}", file.error().message(), advice);
  }
  Result<v1::Tensor> tensor = ParseNpy(*file);
  if (!tensor && is_text && !file->starts_with(kNpyMagic)) {
    return Fail(tensor.error().reason(), "{} {}", tensor.error().message(), advice);
  }
  RETURN_IF_ERROR(tensor);
  RETURN_IF_ERROR(ConvertExactly(*tensor, input.spec.datatype()));
  return tensor;
}

// Adds dimensions of 1 if the tensor then fits: in front, which makes it a batch of one, or else
// behind, where the model fixes them. Otherwise it stays, so that the refusal quotes it as given.
void AddMissingDimensions(v1::Tensor& tensor, const v1::TensorSpec& spec) {
  const std::span<const int64_t> given = Dimensions(tensor);
  const std::span<const int64_t> wanted = Dimensions(spec);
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
    return Fail(v1::REASON_TENSOR_MISMATCH, "it holds {}, but the model takes {}.",
                from == nullptr ? "strings" : from->numpy_name, DataTypeName(wanted));
  }
  if (from->datatype == v1::DATA_TYPE_BF16) {
    return Fail(v1::REASON_TENSOR_MISMATCH,
                "it holds raw bytes ('V2'), but the model takes {}. Save it as {}.",
                DataTypeName(wanted), to->numpy_name);
  }
  const bool may_be_bits =
      from->datatype == v1::DATA_TYPE_UINT16 || from->datatype == v1::DATA_TYPE_INT16;
  if (wanted == v1::DATA_TYPE_BF16 && may_be_bits) {
    return Fail(v1::REASON_TENSOR_MISMATCH,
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
    auto input = MatchInput(argument, model);
    RETURN_IF_ERROR(input);
    inputs.push_back(*input);
  }
  for (const v1::TensorSpec& spec : model.inputs()) {
    const auto given = std::ranges::count_if(
        inputs, [&](const InputArgument& input) { return input.spec.name() == spec.name(); });
    if (given > 1) {
      return Mistake("input {} is given twice.", Quoted(spec.name()));
    }
    if (given == 0 && !spec.optional()) {
      return Fail(v1::REASON_TENSOR_MISMATCH, "model {} needs the input {}, {} {}. Add {} or {}.",
                  Quoted(model.name()), Quoted(spec.name()), DataTypeName(spec.datatype()),
                  FormatShape(Dimensions(spec)), Quoted(spec.name() + "=file.npy"),
                  Quoted(spec.name() + "=VALUE"));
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
      return Fail(v1::REASON_TENSOR_MISMATCH,
                  "it holds {}, and the model takes {}, which cannot hold {} (element {}) exactly. "
                  "If values may change, convert it to {} first.",
                  from->numpy_name, DataTypeName(wanted), from->format(value),
                  FormatIndex(Dimensions(tensor), position), to->numpy_name);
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
    return Blame(Abridged(input.spec.name() + '=' + input.text, kMostQuoted), tensor.error());
  }
  tensor->set_name(input.spec.name());
  // A file states its shape, but Triton has no tensors without dimensions.
  if (!is_file || tensor->shape().empty()) {
    AddMissingDimensions(*tensor, input.spec);
  }
  return tensor;
}

}  // namespace tensorlease::daemon
