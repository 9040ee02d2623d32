// A request as it goes to Triton, and what comes back, in terms that both routes share.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "broker/request/job.h"
#include "inference/inference.pb.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

// What the request says of an output. If it does not name it, the result has no fields set.
inline const v1::RequestedOutput& Requested(const v1::InferRequest& request,
                                            const std::string& name) {
  const auto found = std::ranges::find(request.outputs(), name, &v1::RequestedOutput::name);
  return found != request.outputs().end() ? *found : v1::RequestedOutput::default_instance();
}

// A request that names no output wants them all.
inline bool IsWanted(const v1::InferRequest& request, const std::string& output) {
  return request.outputs().empty() || !Requested(request, output).name().empty();
}

// Everything that it refers to must stay unchanged until the reply arrives.
struct Submission {
  // Older Tritons refuse an empty slice, so an output that has one is asked for inline.
  static bool InRegion(const v1::RequestedOutput& output) { return output.slice().byte_size() > 0; }

  const std::string& RegionOf(const v1::Slice& slice) const {
    return dispatch.region_names.at(LeaseId{slice.lease_id()});
  }
  const std::string& Version() const {
    return dispatch.version.empty() ? request.version() : dispatch.version;
  }

  // Without an `original`, an input that has neither data nor a slice is sent as zeros.
  const v1::InferRequest& request;
  const Dispatch& dispatch;
  // For a request that came in Triton's own API: all but its raw contents and the parameters that
  // name regions and sequences. Its tensors are in the same order as those of `request`.
  const inference::ModelInferRequest* original = nullptr;
  size_t original_bytes = 0;
  Headers headers;
  // HTTP would lose something of the request, or of the answer.
  bool needs_grpc = false;
  // Nothing else is open on its channel, so it may go over HTTP.
  bool may_leave_channel = false;
  // Its caller meant `headers` for Triton's HTTP port.
  bool has_http_headers = false;
};

struct TritonReply {
  // Outputs that went to a region have empty data.
  Result<v1::InferResponse> response;
  // Triton's message without its raw contents. Unset if the reply came over HTTP.
  std::optional<inference::ModelStreamInferResponse> original;
  // Triton's gRPC code for an error; 0 if it gave none.
  int code = 0;
};

struct ReplySink {
  // Set for a decoupled model. It gets each message of the model's, and the next comes only after
  // `more` has been called. `done` then gets an empty response, or the first error.
  Function<void(TritonReply part, Task more)> part;
  // Set if the reply is deferred, which needs a gRPC call of its own.
  Function<void(Task read)> ready;
  Function<void(TritonReply)> done;
};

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

// These visit each parameter as a name and a bool, an int64_t, a double or a string.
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
