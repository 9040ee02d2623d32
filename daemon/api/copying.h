// Where the upstream cannot map a region, the daemon carries its tensors there and back inline.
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
  // Of the pinned regions that are copied. There is at least one.
  Copying(const std::vector<Pin>& pins, CopyTotals& totals);

  Scheduler& Workers() const { return *workers_; }
  bool HasAnOutputOf(const v1::InferRequest& request) const;

  // Fails if the inputs are more than the upstream takes, or than there is room for.
  Result<> Reserve(const v1::InferRequest& request);

  // Both block.
  // Makes the request that is sent: its tensors in those regions are inline.
  Result<> CopyIn(const v1::InferRequest& request);
  // Writes the outputs where `request` wants them, and leaves them as the upstream would have.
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
