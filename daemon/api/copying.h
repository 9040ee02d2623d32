// If the upstream cannot map a region, the daemon copies its tensors into the request and copies
// the outputs back.
#pragma once

#include "api/context.h"
#include "api/transfers.h"

namespace tensorlease::daemon {

// The copies of one request.
class Copying {
 public:
  Copying(ApiContext& context, const Request& broker_request, const v1::InferRequest& request)
      : context_(context), broker_request_(broker_request), request_(request) {}

  // Builds the request to send, with the tensors of those regions inline. Fails if that would
  // exceed the upstream's message limit, or too many bytes are being copied.
  Result<Transfers> CopyIn(const Pin& in_copied_region);
  const v1::InferRequest& ToSend() const { return to_send_; }

  // Writes the outputs to their slices, and makes the response look as if the upstream had done so.
  Transfers CopyOut(v1::InferResponse& response);

 private:
  // Null unless the tensor lies in one of those regions.
  const Pin* PinIfCopied(const auto& tensor) const;

  ApiContext& context_;
  const Request& broker_request_;
  const v1::InferRequest& request_;
  Charge reserved_;
  v1::InferRequest to_send_;
};

}  // namespace tensorlease::daemon
