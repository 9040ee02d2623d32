// What Triton's two wire formats have in common: the parameters and headers that say the same
// thing in both. Each is visited as a name and a bool, an int64_t, a double or a string.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "broker/upstream.h"
#include "upstream/grpc_client.h"

namespace tensorlease::daemon {

// Triton takes few parameters unsigned.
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
  const v1::InferRequest& request = submission.request;
  if (submission.sequence_id) {
    if (const auto* text = std::get_if<std::string>(&*submission.sequence_id)) {
      visit("sequence_id", *text);
    } else {
      visit("sequence_id", Signed(std::get<uint64_t>(*submission.sequence_id)));
    }
    visit("sequence_start", request.sequence_start());
    visit("sequence_end", request.sequence_end());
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

inline Headers TraceHeaders(const v1::InferRequest& request) {
  Headers headers;
  if (!request.traceparent().empty()) {
    headers.emplace_back("traceparent", request.traceparent());
  }
  if (!request.tracestate().empty()) {
    headers.emplace_back("tracestate", request.tracestate());
  }
  return headers;
}

}  // namespace tensorlease::daemon
