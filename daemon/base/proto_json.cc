#include "base/proto_json.h"

#include <boost/json.hpp>

namespace tensorlease::daemon {
namespace {

namespace json = boost::json;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

json::object ToObject(const Message& message);

// Reads a singular field, or one element of a repeated one.
json::value ToValue(const Message& message, const FieldDescriptor* field, int index = 0) {
  const Reflection& reflection = *message.GetReflection();
  const auto read = [&](auto singular, auto repeated) -> decltype(auto) {
    return field->is_repeated() ? (reflection.*repeated)(message, field, index)
                                : (reflection.*singular)(message, field);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return read(&Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return read(&Reflection::GetInt64, &Reflection::GetRepeatedInt64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return read(&Reflection::GetUInt32, &Reflection::GetRepeatedUInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return read(&Reflection::GetUInt64, &Reflection::GetRepeatedUInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return read(&Reflection::GetDouble, &Reflection::GetRepeatedDouble);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return read(&Reflection::GetFloat, &Reflection::GetRepeatedFloat);
    case FieldDescriptor::CPPTYPE_BOOL:
      return read(&Reflection::GetBool, &Reflection::GetRepeatedBool);
    case FieldDescriptor::CPPTYPE_ENUM:
      return json::string(read(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name());
    case FieldDescriptor::CPPTYPE_STRING:
      return json::string(read(&Reflection::GetString, &Reflection::GetRepeatedString));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToObject(field->is_repeated() ? reflection.GetRepeatedMessage(message, field, index)
                                           : reflection.GetMessage(message, field));
  }
  return nullptr;
}

json::array ToArray(const Message& message, const FieldDescriptor* field) {
  json::array array;
  for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index) {
    array.push_back(ToValue(message, field, index));
  }
  return array;
}

// On the wire, a map is a list of {key, value} messages.
json::object EntriesToObject(const json::array& entries) {
  json::object object;
  for (const json::value& entry : entries) {
    const json::value& key = entry.at("key");
    const json::value* value = entry.as_object().if_contains("value");
    const std::string name = key.is_string() ? std::string(key.as_string()) : json::serialize(key);
    object[name] = value != nullptr ? *value : json::value(json::object());
  }
  return object;
}

json::object ToObject(const Message& message) {
  json::object object;
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* field = message.GetDescriptor()->field(index);
    if (field->is_map()) {
      object[field->name()] = EntriesToObject(ToArray(message, field));
    } else if (field->is_repeated()) {
      object[field->name()] = ToArray(message, field);
    } else if (!field->has_presence() || message.GetReflection()->HasField(message, field)) {
      object[field->name()] = ToValue(message, field);
    }
  }
  return object;
}

}  // namespace

std::string ToJson(const Message& message) {
  return json::serialize(ToObject(message));
}

}  // namespace tensorlease::daemon
