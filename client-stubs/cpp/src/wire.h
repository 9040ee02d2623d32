// Between the API's messages and the library's own types.
#pragma once

#include <string>

#include "messages.h"
#include "tensorlease/datatype.h"
#include "tensorlease/error.h"
#include "tensorlease/lease.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

using Dimensions = google::protobuf::RepeatedField<std::int64_t>;

inline DataType FromWire(v1::DataType datatype) {
  return static_cast<DataType>(datatype);
}
inline v1::DataType ToWire(DataType datatype) {
  return static_cast<v1::DataType>(datatype);
}

inline Shape FromWire(const Dimensions& shape) {
  return {shape.begin(), shape.end()};
}
inline Dimensions ToWire(const Shape& shape) {
  return {shape.begin(), shape.end()};
}

Error FromWire(const v1::Error& error);

// A GPU's ordinal in this process becomes its UUID.
v1::Placement ToWire(const Placement& placement);

// An unset slice is empty too.
inline bool HasRoom(const v1::LayoutTensor& tensor) {
  return tensor.slice().byte_size() > 0;
}

template <typename Message>
Message Parse(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) {
    throw Refusal(Reason::kInternal, "the daemon sent a malformed " + message.GetTypeName());
  }
  return message;
}

}  // namespace tensorlease::internal
