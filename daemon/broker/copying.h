// Where the upstream cannot map a region, the daemon carries its tensors there and back inline.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "broker/region.h"

namespace tensorlease::daemon {

// The copies of one request. Its pins must outlive this.
class Copying {
 public:
  // Of the pinned regions that are copied. There is at least one.
  explicit Copying(const std::vector<Pin>& pins);

  Scheduler& Workers() const { return *workers_; }
  bool HasAnOutputOf(const v1::InferRequest& request) const;

  // Fails if the inputs are more than the upstream takes, or than there is room for in `under_way`.
  Result<> Reserve(const v1::InferRequest& request, Account& under_way);

  // Both block.
  // Makes the request that is sent: its tensors in those regions are inline.
  Result<> CopyIn(const v1::InferRequest& request);
  // Writes the outputs where `request` wants them, and leaves them as the upstream would have.
  Result<> CopyOut(const v1::InferRequest& request, v1::InferResponse& response);

  const v1::InferRequest& ToSend() const { return to_send_; }
  uint64_t CopiedBytes() const { return copied_; }

 private:
  // Null unless the tensor lies in one of the regions.
  Backing* BackingOf(const auto& tensor) const;

  std::map<LeaseId, Backing*> backings_;
  Scheduler* workers_ = nullptr;
  Charge reserved_;
  v1::InferRequest to_send_;
  uint64_t copied_ = 0;
};

}  // namespace tensorlease::daemon
