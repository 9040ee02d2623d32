// What Triton's two wire formats have in common: the parameters and headers that say the same
// thing in both. Each is visited as a name and a bool, an int64_t, a double or a string.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "upstream/submission.h"

namespace tensorlease::daemon {

// Whether a parameter is Triton's own, rather than the caller's or the model's.
inline bool IsReservedParameter(std::string_view name) {
  constexpr auto kReserved =
      std::to_array<std::string_view>({"priority", "timeout", "headers", "binary_data_output",
                                       "sequence_id", "sequence_start", "sequence_end"});
  return name.starts_with("triton_") || std::ranges::count(kReserved, name) > 0;
}

// Triton accepts most integer parameters only as signed numbers.
inline int64_t Signed(uint64_t value) {
  return static_cast<int64_t>(std::min<uint64_t>(value, std::numeric_limits<int64_t>::max()));
}

void VisitSliceParameters(const Submission& submission, const v1::Slice& slice, auto visit) {
  visit("shared_memory_region", submission.RegionOf(slice));
  visit("shared_memory_byte_size", Signed(slice.byte_size()));
  if (slice.offset() > 0) {
    visit("shared_memory_offset", Signed(slice.offset()));
  }
}

void VisitOutputParameters(const Submission& submission, const v1::RequestedOutput& output,
                           auto visit) {
  if (Submission::InRegion(output)) {
    VisitSliceParameters(submission, output.slice(), visit);
  } else if (output.classification() > 0) {
    visit("classification", Signed(output.classification()));
  }
}

void VisitSequenceParameters(const Submission& submission, auto visit) {
  if (const std::optional<SequenceId>& id = submission.dispatch.sequence_id) {
    if (const auto* text = std::get_if<std::string>(&*id)) {
      visit("sequence_id", *text);
    } else {
      // Triton takes the id signed, and casts it back.
      visit("sequence_id", static_cast<int64_t>(std::get<uint64_t>(*id)));
    }
    visit("sequence_start", submission.dispatch.sequence_start);
    visit("sequence_end", submission.request.sequence_end());
  }
}

void VisitParameters(const auto& parameters, auto visit) {
  for (const auto& [name, parameter] : parameters) {
    if (parameter.has_bool_value()) {
      visit(name, parameter.bool_value());
    } else if (parameter.has_int_value()) {
      visit(name, parameter.int_value());
    } else if (parameter.has_double_value()) {
      visit(name, parameter.double_value());
    } else {
      visit(name, parameter.string_value());
    }
  }
}

void VisitRequestParameters(const Submission& submission, auto visit) {
  const v1::InferRequest& request = submission.request;
  VisitParameters(request.parameters(), visit);
  if (request.priority() > 0) {
    visit("priority", Signed(request.priority()));
  }
  if (request.queue_timeout_us() > 0) {
    visit("timeout", DurationFromMicros(request.queue_timeout_us()).count());
  }
  VisitSequenceParameters(submission, visit);
}

}  // namespace tensorlease::daemon
