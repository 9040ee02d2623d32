// The library's types to and from the suite's JSON.
#pragma once

#include <tensorlease/tensorlease.h>

#include <boost/json/value.hpp>
#include <boost/json/value_to.hpp>
#include <string_view>

namespace conformance {

namespace json = boost::json;

// A field, or its zero if there is none.
template <typename T>
T Field(const json::object& fields, std::string_view name) {
  const json::value* value = fields.if_contains(name);
  return value != nullptr ? json::value_to<T>(*value) : T{};
}

tensorlease::Duration ReadMilliseconds(const json::object& fields, std::string_view name,
                                       tensorlease::Duration absent = tensorlease::kForever);

// Each reads its part of a command.
tensorlease::Tensors ReadInputs(const json::object& command);
tensorlease::InferOptions ReadOptions(const json::object& command);
tensorlease::Layout ReadLayout(const json::object& command);

json::object ToJson(const tensorlease::Result& result);
json::object ToJson(const tensorlease::ModelInfo& model);
json::object ToJson(const tensorlease::Error& error);

}  // namespace conformance
