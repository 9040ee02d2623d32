#include "broker/lessor.h"

namespace tensorlease::daemon {
namespace {

// Half of libuv's pool.
constexpr int kMostGpuWorkers = 2;

using Leased = Result<std::shared_ptr<Region>>;

// As opposed to a GPU that is merely full.
bool CannotShareGpu(const Leased& leased) {
  return !leased && (leased.error().reason() == v1::REASON_MEMORY_UNAVAILABLE ||
                     leased.error().reason() == v1::REASON_REGISTRATION_FAILED);
}

void NameLeases(const v1::LeaseResponse& response,
                google::protobuf::RepeatedPtrField<v1::LayoutTensor>& tensors) {
  for (v1::LayoutTensor& tensor : tensors) {
    if (tensor.has_slice()) {
      tensor.mutable_slice()->set_lease_id(response.leases(static_cast<int>(tensor.part())).id());
    }
  }
}

}  // namespace

void TakeBack(const Session& owner,
              const google::protobuf::RepeatedPtrField<v1::LeaseInfo>& leases) {
  for (const v1::LeaseInfo& lease : leases) {
    if (auto region = owner.FindLease(lease.id())) {
      (*region)->Release();
    }
  }
}

Lessor::Lessor(Scheduler& scheduler, Memory& host, Memory& cuda, Regions& regions,
               const SessionIndex& sessions)
    : scheduler_(scheduler),
      gpu_workers_(scheduler, kMostGpuWorkers),
      host_{.memory = host, .workers = scheduler},
      cuda_{.memory = cuda, .workers = gpu_workers_},
      regions_(regions),
      sessions_(sessions) {}

void Lessor::Lease(const std::shared_ptr<Session>& owner, const v1::Placement& placement,
                   uint64_t byte_size, Granted granted) {
  Granted finish = [this, granted = std::move(granted)](Leased leased) mutable {
    if (!leased && leased.error().reason() == v1::REASON_OUT_OF_MEMORY) {
      AskForTrim();
    }
    granted(std::move(leased));
  };
  if (placement.memory() == v1::MEMORY_KIND_CUDA) {
    LeaseOnGpu(owner, placement.device(), byte_size, std::move(finish));
  } else if (placement.memory() == v1::MEMORY_KIND_AUTO) {
    LeaseOnGpu(owner, placement.device(), byte_size,
               [this, owner, byte_size, finish = std::move(finish)](Leased leased) mutable {
                 if (CannotShareGpu(leased)) {
                   LeaseOnHost(owner, byte_size, leased.error().message(), std::move(finish));
                 } else {
                   finish(std::move(leased));
                 }
               });
  } else {
    LeaseOnHost(owner, byte_size, "", std::move(finish));
  }
}

void Lessor::LeaseOnHost(const std::shared_ptr<Session>& owner, uint64_t byte_size,
                         std::string fallback_reason, Granted granted) {
  Result<Pool> pool = host_.memory.Locate("");
  if (!pool) {
    granted(Forward(pool));
    return;
  }
  regions_.Open(owner, host_, *pool, byte_size, std::move(fallback_reason), std::move(granted));
}

void Lessor::LeaseOnGpu(const std::shared_ptr<Session>& owner, const std::string& device,
                        uint64_t byte_size, Granted granted) {
  Granted opened = [this, granted = std::move(granted)](Leased leased) mutable {
    if (leased) {
      cuda_problem_.clear();
    } else if (leased.error().reason() == v1::REASON_REGISTRATION_FAILED) {
      cuda_problem_ = leased.error().message();
    } else {
      regions_.NoteFault(leased.error());
    }
    granted(std::move(leased));
  };
  cuda_.workers.Offload(
      [this, device] { return cuda_.memory.Locate(device); },
      [this, owner, byte_size, opened = std::move(opened)](Result<Pool> pool) mutable {
        if (pool) {
          regions_.Open(owner, cuda_, *pool, byte_size, "", std::move(opened));
        } else {
          opened(Forward(pool));
        }
      });
}

void Lessor::Lease(std::shared_ptr<Session> owner, v1::Layout layout,
                   Done<v1::LeaseResponse> done) {
  v1::LeaseResponse response;
  *response.mutable_layout() = std::move(layout);
  LeaseNextPart(std::move(owner), std::move(response), std::move(done));
}

void Lessor::LeaseNextPart(std::shared_ptr<Session> owner, v1::LeaseResponse response,
                           Done<v1::LeaseResponse> done) {
  v1::Layout& layout = *response.mutable_layout();
  if (response.leases_size() == layout.parts_size()) {
    NameLeases(response, *layout.mutable_inputs());
    NameLeases(response, *layout.mutable_outputs());
    done(std::move(response));
    return;
  }
  const v1::LayoutPart part = layout.parts(response.leases_size());
  Lease(
      owner, part.placement(), part.byte_size(),
      [this, owner, response = std::move(response), done = std::move(done)](Leased leased) mutable {
        if (!leased) {
          TakeBack(*owner, response.leases());
          done(Forward(leased));
          return;
        }
        *response.add_leases() = (*leased)->Info();
        LeaseNextPart(std::move(owner), std::move(response), std::move(done));
      });
}

void Lessor::AskForTrim() {
  // A client that keeps asking for too much must not keep everyone busy.
  constexpr Duration kLeastInterval = std::chrono::milliseconds(100);
  if (scheduler_.Now() < next_trim_) {
    return;
  }
  next_trim_ = scheduler_.Now() + kLeastInterval;
  v1::OpenSessionResponse event;
  event.mutable_trim();
  for (const std::shared_ptr<Session>& session : sessions_.All()) {
    if (!session->ended && !session->leases.empty()) {
      session->observer->Notify(event);
    }
  }
}

std::string Lessor::CudaProblem() const {
  std::string problem = cuda_.memory.Problem();
  return problem.empty() ? cuda_problem_ : problem;
}

}  // namespace tensorlease::daemon
