#pragma once

#include <google/protobuf/message.h>

#include <string>

namespace tensorlease::daemon {

// A message as compact JSON, in the form that Triton's HTTP API and `jq` users expect: the
// .proto's own field names, 64-bit integers as numbers (protobuf's printer quotes them), enums by
// name, and fields that have their default too. Unset sub-messages and oneofs are left out.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace tensorlease::daemon
