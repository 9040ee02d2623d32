#include "cli/inputs.h"

#include <algorithm>

#include "base/datatype.h"
#include "base/text.h"
#include "cli/elements.h"
#include "cli/npy.h"
#include "cli/settings.h"
#include "config/read_file.h"
#include "config/spelling.h"

namespace tensorlease::daemon {
namespace {

Result<InputFile> MatchInput(const std::string& argument, const v1::ModelInfo& model) {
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
    return InputFile{*longest, argument.substr(longest->name().size() + 1)};
  }
  const std::string name = argument.substr(0, argument.find('='));
  if (name == argument) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} is not NAME=FILE. Write one like {}.",
                Quoted(argument), Quoted((names.empty() ? "NAME" : names.front()) + "=file.npy"));
  }
  return Fail(v1::REASON_TENSOR_UNKNOWN, "model {} has no input {}. {}", Quoted(model.name()),
              Quoted(name), SuggestSpelling(name, names));
}

bool IsNotNpy(std::string_view start) {
  return start.size() >= kNpyMagic.size() && !start.starts_with(kNpyMagic);
}

// Triton has no tensors without dimensions: a model's scalar is [1], or [1, 1] if it batches.
void FitScalar(v1::Tensor& tensor, const v1::TensorSpec& spec) {
  const auto may_be_one = [](int64_t dimension) { return dimension == 1 || dimension == -1; };
  if (tensor.shape().empty() && std::ranges::all_of(Dimensions(spec), may_be_one)) {
    tensor.mutable_shape()->Resize(spec.shape_size(), 1);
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

Result<std::vector<InputFile>> MatchInputs(const std::vector<std::string>& arguments,
                                           const v1::ModelInfo& model) {
  std::vector<InputFile> inputs;
  for (const std::string& argument : arguments) {
    auto input = MatchInput(argument, model);
    RETURN_IF_ERROR(input);
    inputs.push_back(*input);
  }
  for (const v1::TensorSpec& spec : model.inputs()) {
    const auto given = std::ranges::count_if(
        inputs, [&](const InputFile& input) { return input.spec.name() == spec.name(); });
    if (given > 1) {
      return Fail(v1::REASON_INVALID_REQUEST, "input {} is given twice.", Quoted(spec.name()));
    }
    if (given == 0 && !spec.optional()) {
      return Fail(v1::REASON_TENSOR_MISMATCH, "model {} needs the input {}, {} {}. Add {}.",
                  Quoted(model.name()), Quoted(spec.name()), DataTypeName(spec.datatype()),
                  FormatShape(Dimensions(spec)), Quoted(spec.name() + "=file.npy"));
    }
  }
  if (std::ranges::count(inputs, "-", &InputFile::path) > 1) {
    return Fail(v1::REASON_INVALID_REQUEST, "only one input can come from standard input ('-').");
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

Result<v1::Tensor> LoadInput(const InputFile& input) {
  Result<v1::Tensor> tensor = ReadFile(input.path, IsNotNpy).and_then(ParseNpy);
  const auto convert = [&](v1::Tensor& read) {
    return ConvertExactly(read, input.spec.datatype());
  };
  if (const Result<> converted = tensor.and_then(convert); !converted) {
    return Blame(input.spec.name() + '=' + input.path, converted.error());
  }
  tensor->set_name(input.spec.name());
  FitScalar(*tensor, input.spec);
  return tensor;
}

}  // namespace tensorlease::daemon
