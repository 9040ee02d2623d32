// Turns a wish for memory into regions: finds the pool, falls back from GPU to host, and grants
// the parts of a layout together or not at all.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "broker/regions.h"
#include "broker/throttle.h"

namespace tensorlease::daemon {

class Lessor {
 public:
  using Granted = Done<std::shared_ptr<Region>>;

  Lessor(Scheduler& scheduler, Memory& host, Memory& cuda, Regions& regions,
         const SessionIndex& sessions);

  void Lease(const std::shared_ptr<Session>& owner, const v1::Placement& placement,
             uint64_t byte_size, Granted granted);

  void Lease(std::shared_ptr<Session> owner, v1::Layout layout, Done<v1::LeaseResponse> done);

  // Why there are no GPU leases, if that is known.
  std::string CudaProblem() const;

 private:
  void LeaseOnHost(const std::shared_ptr<Session>& owner, uint64_t byte_size,
                   std::string fallback_reason, Granted granted);
  void LeaseOnGpu(const std::shared_ptr<Session>& owner, const std::string& device,
                  uint64_t byte_size, Granted granted);
  void LeaseNextPart(std::shared_ptr<Session> owner, v1::LeaseResponse response,
                     Done<v1::LeaseResponse> done);
  void AskForTrim();

  Scheduler& scheduler_;
  Throttle gpu_workers_;
  Source host_;
  Source cuda_;
  Regions& regions_;
  const SessionIndex& sessions_;
  // From the latest attempt.
  std::string cuda_problem_;
  TimePoint next_trim_;
};

// Takes back leases that their client will never hear of.
void TakeBack(const Session& owner,
              const google::protobuf::RepeatedPtrField<v1::LeaseInfo>& leases);

}  // namespace tensorlease::daemon
