// A request as it goes to Triton, and what comes back.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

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

}  // namespace tensorlease::daemon
