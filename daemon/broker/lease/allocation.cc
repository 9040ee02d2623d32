// How a lease is allocated: it finds its pool, waits for room, and falls back from GPU to host
// memory.
#include <functional>

#include "base/text.h"
#include "broker/lease/regions.h"

namespace tensorlease::daemon {
namespace {

class LeaseAttempt : public std::enable_shared_from_this<LeaseAttempt> {
 public:
  LeaseAttempt(Regions& regions, LeaseOrder order, Granted granted,
               std::unique_ptr<Backing> borrowed)
      : regions_(regions),
        order_(std::move(order)),
        granted_(std::move(granted)),
        borrowed_(std::move(borrowed)) {}

  void Start() {
    if (!WantsGpu()) {
      Try();
      return;
    }
    regions_.cuda_asked_for = true;
    auto locate = [this] { return context_.cuda_memory.Locate(order_.placement.device()); };
    auto on_located = [this, self = shared_from_this()](const Result<Pool>& pool) {
      if (pool) {
        terms_.pool = *pool;
        Try();
      } else {
        GiveUp(pool.error());
      }
    };
    context_.gpu_workers.Offload(locate, on_located);
  }

 private:
  bool MayFallBack() const { return order_.placement.memory() == v1::MEMORY_KIND_AUTO; }
  bool WantsGpu() const {
    return MayFallBack() || order_.placement.memory() == v1::MEMORY_KIND_CUDA;
  }

  void Try() {
    // No machine has this much memory, and smaller sizes cannot overflow the accounts.
    constexpr uint64_t kAbsurdSize = uint64_t{1} << 48;
    if (terms_.AllocatedBytes() > kAbsurdSize) {
      Refuse(MakeError(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: no {} has that much",
                       FormatBytes(terms_.byte_size),
                       terms_.pool.name == kHostPool ? "/dev/shm" : "GPU"));
      return;
    }
    context_.waiting_room.Enter(order_, [this, self = shared_from_this()](Result<Charges> charges) {
      if (charges) {
        Region& region = regions_.Add(terms_, std::move(*charges), std::move(borrowed_));
        region.Open(std::bind_front(&LeaseAttempt::OnOpened, self));
      } else {
        Refuse(charges.error());
      }
    });
  }

  void OnOpened(Result<std::shared_ptr<Region>> opened) {
    if (opened) {
      if (WantsGpu()) {
        regions_.cuda_problem.clear();
      }
      granted_(std::move(opened));
    } else if (opened.error().reason() == v1::REASON_OUT_OF_MEMORY &&
               context_.scheduler.Now() < order_.deadline) {
      // The quotas allow the lease, but other programs have filled the device.
      context_.waiting_room.AskForTrim(*terms_.owner, Demand::Scope::kTotal);
      retry_ = context_.scheduler.After(2 * WaitingRoom::kPollInterval,
                                        std::bind_front(&LeaseAttempt::Try, shared_from_this()));
    } else {
      Refuse(opened.error());
    }
  }

  void Refuse(const Error& refusal) {
    if (refusal.reason() == v1::REASON_OUT_OF_MEMORY ||
        refusal.reason() == v1::REASON_QUOTA_EXCEEDED) {
      context_.quotas.CountRefusal(terms_, context_.scheduler.Now());
      context_.events.Add("was refused: " + refusal.message(), terms_.owner.get());
    }
    GiveUp(refusal);
  }

  void GiveUp(const Error& error) {
    const bool upstream_refused = error.reason() == v1::REASON_REGISTRATION_FAILED;
    if (WantsGpu() && upstream_refused) {
      regions_.cuda_problem = error.message();
    } else if (WantsGpu()) {
      regions_.NoteFault(error);
    }
    // Fall back only if GPU memory cannot be shared at all, as opposed to being full.
    if (MayFallBack() && (upstream_refused || error.reason() == v1::REASON_MEMORY_UNAVAILABLE)) {
      order_.placement.Clear();
      terms_.pool = context_.host_pool;
      terms_.fallback_reason = error.message();
      Try();
    } else {
      granted_(Failure(error));
    }
  }

  Regions& regions_;
  BrokerContext& context_ = regions_.context;
  LeaseOrder order_;
  LeaseTerms& terms_ = order_.terms;
  Granted granted_;
  std::unique_ptr<Backing> borrowed_;
  Timer retry_;
};

}  // namespace

void Regions::Lease(LeaseOrder order, Granted granted, std::unique_ptr<Backing> borrowed) {
  if (order.terms.pool.name.empty()) {
    order.terms.pool = context.host_pool;
  }
  std::make_shared<LeaseAttempt>(*this, std::move(order), std::move(granted), std::move(borrowed))
      ->Start();
}

}  // namespace tensorlease::daemon
