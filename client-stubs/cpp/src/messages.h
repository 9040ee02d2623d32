// The errors that the library makes itself, and the text in them.
#pragma once

#include <string>
#include <string_view>

#include "tensorlease/datatype.h"
#include "tensorlease/error.h"

namespace tensorlease::internal {

// An error about something that was never sent, and so did not run.
[[gnu::cold]] Error Refusal(Reason reason, const std::string& message,
                            std::string_view tensor = {});

// The same error, for a request that got further.
Error WithOutcome(const Error& error, Outcome outcome);

std::string Quoted(std::string_view name);

// Replaces each byte that is not valid UTF-8 with '?', since protobuf would refuse it.
std::string AsUtf8(std::string text);

// "FP32 [1, 3, 224, 224]".
std::string Describe(DataType datatype, const Shape& shape);

std::string ErrnoText(int error);

// The keys of a map, quoted and between commas, or "none".
template <typename Map>
std::string ListNames(const Map& map) {
  std::string list;
  for (const auto& [name, value] : map) {
    list += (list.empty() ? "" : ", ") + Quoted(name);
  }
  return list.empty() ? "none" : list;
}

}  // namespace tensorlease::internal
