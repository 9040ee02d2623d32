// A fuzz target hands bytes to one parser, and aborts unless the outcome makes sense.
#pragma once

#include <google/protobuf/message.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace tensorlease::daemon {

struct FuzzTarget {
  // Returns whether the parser accepted the input, as it must accept each seed.
  bool (*run)(std::string_view input);
  std::vector<std::string> seeds;
  // Set if the input is a message of this type, to have it changed field by field.
  const google::protobuf::Message* prototype = nullptr;
};

FuzzTarget FramesTarget();
FuzzTarget GrpcCallsTarget();
FuzzTarget RequestsTarget();
FuzzTarget LayoutsTarget();
FuzzTarget StringsTarget();
FuzzTarget HttpRepliesTarget();
FuzzTarget GrpcRepliesTarget();
FuzzTarget UpstreamErrorsTarget();
FuzzTarget SavedStateTarget();
FuzzTarget NpyTarget();

// Changes one field, at any depth.
void MutateMessage(google::protobuf::Message& message, unsigned seed);

inline bool Parse(std::string_view bytes, google::protobuf::Message& message) {
  return message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

// A message with text that is not UTF-8 can be sent, but no client can parse it.
inline void ExpectDeliverable(const google::protobuf::Message& message) {
  const std::unique_ptr<google::protobuf::Message> received(message.New());
  Expect(Parse(message.SerializeAsString(), *received), "a client can parse what it is sent");
}

inline void ExpectClear(const Error& error) {
  Expect(error.reason() != v1::REASON_UNSPECIFIED && !error.message().empty(),
         "a refusal names its cause");
  ExpectDeliverable(error);
}

template <typename T>
bool Accepted(const Result<T>& result) {
  if (!result) {
    ExpectClear(result.error());
  }
  return result.has_value();
}

}  // namespace tensorlease::daemon
