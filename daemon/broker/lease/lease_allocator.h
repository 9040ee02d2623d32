// Allocates leases. It finds the pool, waits for room, falls back from GPU to host memory, and
// grants all parts of a request or none.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "broker/lease/regions.h"
#include "broker/lease/throttle.h"

namespace tensorlease::daemon {

inline constexpr const char* kGpuMemoryEnds = "GPU memory does not survive a restart of the daemon";

// Memory that a client owns.
struct ClientMemory {
  std::unique_ptr<Backing> backing;
  std::shared_ptr<SameFileRegions> same_file;
};

class LeaseAllocator {
 public:
  // Who wants memory, and how long they wait for it.
  struct Requester {
    std::shared_ptr<Session> session;
    WaitLimit wait_limit;
    bool register_meanwhile = false;
  };

  LeaseAllocator(BrokerContext& context, Regions& regions) : context_(context), regions_(regions) {}

  // Even a short wait is extended, so that clients have time to trim their pools.
  WaitLimit Waiting(Duration wait, std::function<bool()> given_up) const;

  void Lease(const Requester& requester, const v1::Placement& placement, uint64_t byte_size,
             Granted granted);
  // Adds a lease to `so_far` for each part that has none yet, or takes them all back.
  void LeaseAll(const Requester& requester, std::vector<v1::LayoutPart> parts,
                Done<v1::LeaseResponse> done, v1::LeaseResponse so_far = {});
  // Registers a client's own memory, which counts against its quotas like a lease.
  void Borrow(const std::shared_ptr<Session>& owner, ClientMemory memory, Granted granted);

  // Tries to allocate staging memory, after a request of this size found none.
  void AddStagingMemory(const std::shared_ptr<Session>& owner, uint64_t byte_size);

  // Takes over a lease of the last daemon, even beyond today's quotas. `memory` is empty unless the
  // lease is borrowed. Blocks.
  Result<> Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease,
                 ClientMemory memory = {});

  // Fills in the memory and its leases.
  void Report(const Caller& caller, bool brief, v1::GetStatusResponse& status) const;

 private:
  struct Attempt;

  void LeaseOnHost(const Requester& requester, uint64_t byte_size, std::string fallback_reason,
                   Granted granted);
  void LeaseOnGpu(const Requester& requester, const std::string& device, uint64_t byte_size,
                  Granted granted);
  LeaseTerms HostTerms(const std::shared_ptr<Session>& owner, uint64_t byte_size) const;
  LeaseTerms TermsOf(const std::shared_ptr<Session>& owner, const ClientMemory& memory) const;
  Bill BillFor(const LeaseTerms& terms);
  void Try(const std::shared_ptr<Attempt>& attempt);
  void OnOpened(const std::shared_ptr<Attempt>& attempt, Result<std::shared_ptr<Region>> opened);
  void Refuse(Attempt& attempt, const Error& refusal);

  BrokerContext& context_;
  Regions& regions_;
  // Half of libuv's pool.
  Throttle gpu_workers_{context_.scheduler, 2};
  Source host_ = {.memory = context_.host_memory, .workers = context_.scheduler};
  Source cuda_ = {.memory = context_.cuda_memory, .workers = gpu_workers_};
  // Why the upstream refused the latest GPU lease. Cleared by a success.
  std::string cuda_problem_;
  bool cuda_asked_for_ = false;
};

}  // namespace tensorlease::daemon
