#include "json.h"

#include <array>
#include <atomic>
#include <boost/json/value_from.hpp>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace conformance {
namespace {

using tensorlease::DataType;
using tensorlease::Shape;
using tensorlease::Tensor;

DataType ReadDataType(std::string_view name) {
  for (int number = 1; number <= static_cast<int>(DataType::kBf16); ++number) {
    if (ToString(static_cast<DataType>(number)) == name) {
      return static_cast<DataType>(number);
    }
  }
  throw std::invalid_argument("no such datatype");
}

Tensor ReadFile(DataType datatype, const Shape& shape, const std::string& path) {
  const auto bytes = std::make_shared<std::string>(std::filesystem::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes->data(), std::ssize(*bytes));
  return Tensor::FromBytes(datatype, shape, std::as_bytes(std::span(*bytes)), bytes);
}

Tensor ReadTensor(const json::object& tensor) {
  const auto shape = Field<Shape>(tensor, "shape");
  switch (const DataType datatype = ReadDataType(Field<std::string>(tensor, "datatype"))) {
    case DataType::kInt32:
      return {Field<std::vector<std::int32_t>>(tensor, "values"), shape};
    case DataType::kInt64:
      return {Field<std::vector<std::int64_t>>(tensor, "values"), shape};
    case DataType::kFp32:
      return {Field<std::vector<float>>(tensor, "values"), shape};
    case DataType::kBytes:
      return Tensor::FromStrings(Field<std::vector<std::string>>(tensor, "strings"), shape);
    default:
      return ReadFile(datatype, shape, Field<std::string>(tensor, "file"));
  }
}

tensorlease::Parameter ReadParameter(const json::value& value) {
  switch (value.kind()) {
    case json::kind::bool_:
      return value.get_bool();
    case json::kind::int64:
      return value.get_int64();
    case json::kind::double_:
      return value.get_double();
    default:
      return std::string(value.as_string());
  }
}

std::string WriteFile(const Tensor& tensor) {
  static std::atomic<int> files = 0;
  const Tensor on_host =
      tensor.device() ? Tensor(tensor.ToVector<std::uint8_t>(), tensor.shape()) : tensor;
  const auto bytes = on_host.Bytes();
  std::string path = "output-" + std::to_string(++files);
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  return path;
}

std::pair<std::string_view, json::value> WriteElements(const Tensor& tensor) {
  switch (tensor.datatype()) {
    case DataType::kInt32:
      return {"values", json::value_from(tensor.ToVector<std::int32_t>())};
    case DataType::kInt64:
      return {"values", json::value_from(tensor.ToVector<std::int64_t>())};
    case DataType::kFp32:
      return {"values", json::value_from(tensor.ToVector<float>())};
    case DataType::kBytes:
      return {"strings", json::value_from(tensor.ToStrings())};
    default:
      return {"file", json::value(WriteFile(tensor))};
  }
}

json::array WriteSpecs(const std::vector<tensorlease::TensorSpec>& specs) {
  json::array written;
  for (const auto& spec : specs) {
    written.push_back(json::object{{"name", spec.name},
                                   {"datatype", ToString(spec.datatype)},
                                   {"shape", json::value_from(spec.shape)}});
  }
  return written;
}

json::object Object(const json::object& fields, std::string_view name) {
  return fields.contains(name) ? fields.at(name).as_object() : json::object{};
}

}  // namespace

tensorlease::Duration ReadMilliseconds(const json::object& fields, std::string_view name,
                                       tensorlease::Duration absent) {
  return fields.contains(name) ? std::chrono::milliseconds(Field<int>(fields, name)) : absent;
}

tensorlease::Tensors ReadInputs(const json::object& command) {
  tensorlease::Tensors inputs;
  for (const auto& input : Object(command, "inputs")) {
    inputs.emplace(input.key(), ReadTensor(input.value().as_object()));
  }
  return inputs;
}

tensorlease::InferOptions ReadOptions(const json::object& command) {
  const json::object fields = Object(command, "options");
  tensorlease::InferOptions options{.timeout = ReadMilliseconds(fields, "timeout_ms"),
                                    .split = Field<bool>(fields, "split"),
                                    .id = Field<std::string>(fields, "request_id"),
                                    .priority = Field<std::uint64_t>(fields, "priority"),
                                    .headers = Field<tensorlease::Headers>(fields, "headers"),
                                    .traceparent = Field<std::string>(fields, "traceparent"),
                                    .sequence_end = Field<bool>(command, "end")};
  options.queue_timeout = ReadMilliseconds(fields, "queue_timeout_ms");
  for (const auto& name : Field<std::vector<std::string>>(fields, "outputs")) {
    options.outputs.push_back({.name = name});
  }
  for (const auto& output : Object(fields, "classification")) {
    options.outputs.push_back({.name = std::string(output.key()),
                               .classification = json::value_to<std::uint32_t>(output.value())});
  }
  for (const auto& parameter : Object(fields, "parameters")) {
    options.parameters.emplace(parameter.key(), ReadParameter(parameter.value()));
  }
  return options;
}

tensorlease::Layout ReadLayout(const json::object& command) {
  tensorlease::Layout layout;
  layout.shapes = Field<tensorlease::Shapes>(command, "shapes");
  layout.byte_sizes = Field<decltype(layout.byte_sizes)>(command, "byte_sizes");
  layout.split = Field<bool>(command, "split");
  if (Field<std::string>(command, "memory") == "cuda") {
    layout.placement.memory = tensorlease::Memory::kCuda;
  }
  return layout;
}

json::object ToJson(const tensorlease::Result& result) {
  json::object outputs;
  for (const auto& [name, tensor] : result.outputs) {
    auto [form, elements] = WriteElements(tensor);
    outputs[name] = {{"datatype", ToString(tensor.datatype())},
                     {"shape", json::value_from(tensor.shape())},
                     {form, std::move(elements)}};
  }
  json::object parameters;
  for (const auto& [name, value] : result.parameters) {
    parameters[name] = std::visit([](const auto& each) { return json::value(each); }, value);
  }
  return {{"outputs", std::move(outputs)},
          {"request_id", result.id},
          {"version", result.version},
          {"parameters", parameters}};
}

json::object ToJson(const tensorlease::ModelInfo& model) {
  return {{"inputs", WriteSpecs(model.inputs)},
          {"outputs", WriteSpecs(model.outputs)},
          {"max_batch_size", model.max_batch_size},
          {"decoupled", model.decoupled},
          {"stateful", model.stateful}};
}

json::object ToJson(const tensorlease::Error& error) {
  constexpr std::array kOutcomes{"NOT_RUN", "RAN", "UNKNOWN"};
  return {{"reason", ToString(error.reason())},
          {"outcome", kOutcomes.at(static_cast<std::size_t>(error.outcome()))},
          {"retryable", error.retryable()},
          {"message", error.what()}};
}

}  // namespace conformance
