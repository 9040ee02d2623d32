// The checks of what clients send.
#pragma once

#include <optional>
#include <string>

#include "base/result.h"
#include "broker/api_limits.h"
#include "broker/model.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

inline bool IsOnHost(const v1::Placement& placement) {
  return placement.memory() == v1::MEMORY_KIND_HOST ||
         placement.memory() == v1::MEMORY_KIND_UNSPECIFIED;
}

inline uint64_t BytesOf(const v1::Tensor& tensor) {
  return tensor.has_slice() ? tensor.slice().byte_size() : tensor.data().size();
}

// request_checks.cc has those that need no model.

Result<> CheckModelName(const std::string& model, const std::string& version);
Result<> CheckSequence(const v1::Sequence& sequence);
Result<> CheckRequest(const v1::InferRequest& request);
// Checks only what the daemon relies on or what would harm the upstream. Triton checks the rest.
Result<> CheckRelayedRequest(const v1::InferRequest& request);
Result<> CheckLayoutSpec(const v1::LayoutSpec& spec);
Result<> CheckLeaseRequest(const v1::LeaseRequest& request);

// Refuses a header that would replace one of the daemon's, or inject another line.
Result<> CheckHeaders(const v1::InferRequest& request, const UpstreamConfig& upstream);
// Returns the request's `headers`, sorted, with names in lower case.
Headers CallersHeaders(const v1::InferRequest& request);
// Returns CallersHeaders and the trace context.
Headers AllHeaders(const v1::InferRequest& request);

// model_checks.cc has the rest.

// Carries the number of rows from one tensor of a request to the next.
struct BatchRows {
  bool may_split = false;
  std::optional<int64_t> rows;
};

Result<> CheckShape(const Model& model, const v1::TensorSpec& spec, Shape shape, BatchRows& batch);
// Fails, with the reason, if a request to this model cannot be split into batches.
Result<> CheckMaySplit(const Model& model);
// Whether a checked request has too many rows for one batch, or no rows.
bool IsSplit(const v1::InferRequest& request, const Model& model);
// Checks all but the lengths of strings in slices, which have to be read first.
Result<> CheckAgainstModel(const v1::InferRequest& request, const Model& model, bool streaming);
// Triton crashes if it classifies a BYTES output, so even relayed requests get this check.
Result<> CheckClassifications(const v1::InferRequest& request, const Model& model);

// Puts a checked request in the form that the upstream needs: types are filled in, slices of
// fixed-size inputs are exact, and empty inputs are inline, as older Tritons refuse empty slices.
void NormaliseRequest(v1::InferRequest& request, const Model& model);

}  // namespace tensorlease::daemon
