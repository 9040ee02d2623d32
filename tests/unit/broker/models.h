// Models and requests for the broker's tests.
#pragma once

#include <google/protobuf/text_format.h>

#include <string>

#include "broker/model.h"

namespace tensorlease::daemon {

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  Expect(google::protobuf::TextFormat::ParseFromString(text, &message), "the test's text parses");
  return message;
}

inline Model ModelFromText(const std::string& info) {
  return {.info = FromText<v1::ModelInfo>(info), .capacity = 1};
}

}  // namespace tensorlease::daemon
