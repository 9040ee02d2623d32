// If the upstream cannot map a region, the daemon copies its tensors into the request and copies
// the outputs back.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <vector>

#include "broker/lease/region.h"

namespace tensorlease::daemon {

struct CopyTotals {
  // The bytes of the copies that are under way.
  Account under_way;
  std::atomic<uint64_t> copied_bytes = 0;
};

// The copies of one request. Its pins must outlive this.
class Copying {
 public:
  // At least one of the pins must be in a region that the upstream cannot map.
  Copying(const std::vector<Pin>& pins, CopyTotals& totals);

  Scheduler& Workers() const { return *workers_; }
  bool HasAnOutputOf(const v1::InferRequest& request) const;

  // Fails if the inputs exceed the upstream's message limit, or too many bytes are being copied.
  Result<> Reserve(const v1::InferRequest& request);

  // Builds the request to send, with the tensors of those regions inline. This and CopyOut block.
  Result<> CopyIn(const v1::InferRequest& request);
  // Writes the outputs to their slices, and makes the response look as if the upstream had done so.
  Result<> CopyOut(const v1::InferRequest& request, v1::InferResponse& response);

  const v1::InferRequest& ToSend() const { return to_send_; }

 private:
  // Null unless the tensor lies in one of the regions.
  Backing* BackingOf(const auto& tensor) const;

  CopyTotals& totals_;
  std::map<LeaseId, Backing*> backings_;
  Scheduler* workers_ = nullptr;
  Charge reserved_;
  v1::InferRequest to_send_;
};

}  // namespace tensorlease::daemon
