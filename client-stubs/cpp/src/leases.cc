#include "leases.h"

#include <thread>
#include <utility>

#include "session.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

// Released memory comes free a moment later, and so does that of other clients' trimmed pools.
constexpr Duration kFirstPause = std::chrono::milliseconds(4);
constexpr Duration kLongestPause = std::chrono::milliseconds(512);

std::string PoolKey(const v1::Placement& placement) {
  return placement.memory() <= v1::MEMORY_KIND_HOST ? "" : placement.SerializeAsString();
}

}  // namespace

Hold Leases::Acquire(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                     Deadline deadline) {
  std::string pool_key = PoolKey(placement);
  if (std::unique_ptr<Region> pooled = pool_.Take(byte_size, pool_key)) {
    Hold hold = Lend(std::move(pooled));
    // Kernels of its last user may still be running, on streams that we know nothing of.
    if (hold->exposed.exchange(false)) {
      hold->gpu->AwaitAllStreams();
    }
    return hold;
  }
  std::unique_ptr<Region> region = LeaseAnew(byte_size, placement, fit, deadline);
  region->pool_key = std::move(pool_key);
  region->reusable = true;
  return Lend(std::move(region));
}

Hold Leases::Adopt(const v1::LeaseInfo& info) {
  return Lend(Map(info));
}

std::unique_ptr<Region> Leases::LeaseAnew(std::size_t byte_size, const v1::Placement& placement,
                                          Fit fit, Deadline deadline) {
  const v1::LeaseInfo info = AskPatiently(byte_size, placement, fit, deadline);
  try {
    return Map(info);
  } catch (const Error& error) {
    if (placement.memory() != v1::MEMORY_KIND_AUTO || info.memory() != v1::MEMORY_KIND_CUDA) {
      throw;
    }
    // The daemon and Triton can share that GPU, but this process cannot.
    std::unique_ptr<Region> region = Map(AskPatiently(byte_size, {}, fit, deadline));
    region->info.fallback_reason = error.what();
    return region;
  }
}

v1::LeaseInfo Leases::AskPatiently(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                                   Deadline deadline) {
  std::size_t asked = pool_.SizeClass(byte_size, fit);
  for (Duration pause = kFirstPause;; pause *= 2) {
    try {
      return Ask(asked, placement, deadline);
    } catch (const Error& error) {
      if (error.reason() != Reason::kOutOfMemory || pause > kLongestPause ||
          2 * pause > deadline.remaining()) {
        throw;
      }
    }
    asked = byte_size;
    Trim();
    std::this_thread::sleep_for(pause);
  }
}

v1::LeaseInfo Leases::Ask(std::size_t byte_size, const v1::Placement& placement,
                          Deadline deadline) {
  v1::LeaseRequest request;
  request.set_session(session_.token());
  request.set_byte_size(byte_size);
  *request.mutable_placement() = placement;
  request.set_timeout_us(deadline.TimeoutUs());
  const auto response = session_.Call<v1::LeaseResponse>("Lease", request);
  if (response.leases().empty()) {
    throw Refusal(Reason::kInternal, "the daemon answered Lease with no lease");
  }
  return response.leases(0);
}

std::unique_ptr<Region> Leases::Map(const v1::LeaseInfo& info) {
  auto region = std::make_unique<Region>();
  region->info = {.id = info.id(),
                  .byte_size = info.byte_size(),
                  .memory = static_cast<Memory>(info.memory()),
                  .path = info.path(),
                  .device = info.device(),
                  .fallback_reason = info.fallback_reason()};
  region->ledger = &session_.ledger();
  try {
    if (info.memory() == v1::MEMORY_KIND_CUDA) {
      region->gpu = &Gpu::ByUuid(info.device());
      region->memory = region->gpu->Import(info.cuda_ipc_handle());
      ++imports_;
    } else {
      region->memory = MapFile(info.path(), info.byte_size());
    }
  } catch (const Error&) {
    SendRelease(info.id());
    throw;
  }
  return region;
}

Hold Leases::Lend(std::unique_ptr<Region> region) {
  return {region.release(),
          [session = session_.shared_from_this(), forks = ForkCount()](Region* lent) {
            std::unique_ptr<Region> returned(lent);
            if (!returned->origin.inherited()) {
              session->leases().GiveBack(std::move(returned), ForkCount() != forks);
            }
          }};
}

// A child that was forked meanwhile has views of the region, which must show no later request.
void Leases::GiveBack(std::unique_ptr<Region> region, bool forked_meanwhile) {
  if (forked_meanwhile || !region->reusable || !session_.ledger().IsClean(region->info.id)) {
    Release(std::move(region));
    return;
  }
  Release(pool_.Put(std::move(region)));
  ScheduleExpiry();
}

void Leases::Release(std::unique_ptr<Region> region) {
  const std::uint64_t id = region->info.id;
  const bool imported = region->gpu != nullptr;
  region.reset();
  session_.ledger().Forget(id);
  // Host memory goes with the session. GPU memory waits for us, even then.
  if (imported || !session_over_) {
    SendRelease(id);
  }
  imports_ -= imported ? 1 : 0;
}

void Leases::Release(Regions regions) {
  for (std::unique_ptr<Region>& region : regions) {
    Release(std::move(region));
  }
}

void Leases::SendRelease(std::uint64_t id) {
  v1::ReleaseRequest request;
  request.set_session(session_.token());
  request.set_lease_id(id);
  session_.lane().Notify("Release", request);
}

// Sets the alarm at most once for each idle period, so that a busy loop never wakes the thread.
void Leases::ScheduleExpiry() {
  if (expiry_scheduled_) {
    return;
  }
  const std::optional<Deadline> expiry = pool_.NextExpiry();
  if (expiry && !expiry_scheduled_.exchange(true)) {
    session_.lane().SetAlarm(*expiry, [this] {
      Release(pool_.TakeExpired());
      expiry_scheduled_ = false;
      ScheduleExpiry();
    });
  }
}

void Leases::Trim() {
  Release(pool_.TakeAll());
}

void Leases::Lose(const v1::LeasesLost& event) {
  for (const std::uint64_t id : event.lease_ids()) {
    session_.ledger().Lose(id, FromWire(event.error()));
    Release(pool_.TakeLease(id));
  }
}

void Leases::Close() {
  session_over_ = true;
  Release(pool_.Close());
}

}  // namespace tensorlease::internal
