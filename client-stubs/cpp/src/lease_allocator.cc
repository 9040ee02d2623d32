#include "lease_allocator.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "session.h"
#include "wire.h"

namespace tensorlease::internal {
namespace {

std::string CacheKey(const v1::Placement& placement) {
  return placement.memory() <= v1::MEMORY_KIND_HOST ? "" : placement.SerializeAsString();
}

std::vector<v1::LeaseInfo> LeasesIn(const v1::Frame& frame) {
  v1::LeaseResponse response;
  if (!response.ParseFromString(frame.reply())) {
    return {};
  }
  return {response.leases().begin(), response.leases().end()};
}

}  // namespace

LeaseAllocator::~LeaseAllocator() {
  for (const std::unique_ptr<Region>& region : put_off_) {
    region->AwaitCallersWork();
  }
}

Hold LeaseAllocator::AcquireZeroed(std::size_t byte_size, const v1::Placement& placement,
                                   Deadline deadline, Duration wait) {
  if (Hold reused = Reuse(byte_size, placement)) {
    reused->Zero();
    return reused;
  }
  return LeaseAnew(byte_size, placement, Fit::kSnug, deadline, wait);
}

Hold LeaseAllocator::AcquireScratch(std::size_t byte_size, const v1::Placement& placement,
                                    Deadline deadline) {
  Hold reused = Reuse(byte_size, placement);
  return reused ? reused : LeaseAnew(byte_size, placement, Fit::kRoomy, deadline, {});
}

Hold LeaseAllocator::Reuse(std::size_t byte_size, const v1::Placement& placement) {
  if (placement.memory() > v1::MEMORY_KIND_HOST) {
    FinishPutOff();
  }
  std::unique_ptr<Region> idle = cache_.Take(byte_size, CacheKey(placement));
  if (!idle) {
    return nullptr;
  }
  idle->asked_size = byte_size;
  idle->dirty_size = std::max(idle->dirty_size, byte_size);
  return Lend(std::move(idle));
}

Hold LeaseAllocator::LeaseAnew(std::size_t byte_size, const v1::Placement& placement, Fit fit,
                               Deadline deadline, Duration wait) {
  const v1::LeaseInfo info = AskForRoom(byte_size, placement, fit, deadline, wait);
  std::unique_ptr<Region> region;
  try {
    region = Map(info);
  } catch (const Error& error) {
    if (placement.memory() != v1::MEMORY_KIND_AUTO || info.memory() != v1::MEMORY_KIND_CUDA) {
      throw;
    }
    // The daemon and Triton can share that GPU, but this process cannot.
    region = Map(AskForRoom(byte_size, {}, fit, deadline, wait));
    region->info.fallback_reason = error.what();
  }
  region->cache_key = CacheKey(placement);
  region->reusable = true;
  region->asked_size = region->dirty_size = byte_size;
  return Lend(std::move(region));
}

// A size is rounded up only if that costs neither a refusal nor a wait.
v1::LeaseInfo LeaseAllocator::AskForRoom(std::size_t byte_size, const v1::Placement& placement,
                                         Fit fit, Deadline deadline, Duration wait) {
  if (wait <= Duration::zero()) {
    try {
      return Ask(cache_.SizeClass(byte_size, fit), placement, deadline, wait);
    } catch (const Error& error) {
      if (!IsForWantOfRoom(error)) {
        throw;
      }
    }
    Trim();
  }
  ++waiting_;
  const auto leave = [](std::atomic<int>* waiting) { --*waiting; };
  const std::unique_ptr<std::atomic<int>, decltype(leave)> place(&waiting_, leave);
  return Ask(byte_size, placement, deadline, wait);
}

v1::LeaseInfo LeaseAllocator::Ask(std::size_t byte_size, const v1::Placement& placement,
                                  Deadline deadline, Duration wait) {
  v1::LeaseRequest request;
  request.set_session(session_.token());
  request.set_byte_size(byte_size);
  *request.mutable_placement() = placement;
  request.set_timeout_us(deadline.TimeoutUs());
  request.set_wait_us(Deadline::Microseconds(wait));
  request.set_register_meanwhile(true);
  // This runs on the connection's thread, so that a resumed session keeps the lease.
  const auto enter = [this](const v1::Frame& frame) {
    const std::scoped_lock lock(mutex_);
    for (const v1::LeaseInfo& lease : LeasesIn(frame)) {
      granted_.emplace(lease.id(), lease.memory());
    }
  };
  const auto release = [this](const v1::Frame& frame) {
    for (const v1::LeaseInfo& lease : LeasesIn(frame)) {
      SendRelease(lease.id());
    }
  };
  const auto response =
      Parse<v1::LeaseResponse>(session_.CallForBytes({"Lease", request, deadline}, enter, release));
  if (response.leases().empty()) {
    throw Refusal(Reason::kInternal, "the daemon answered Lease with no lease");
  }
  return response.leases(0);
}

LeaseAllocator::Granted LeaseAllocator::granted() {
  const std::scoped_lock lock(mutex_);
  return granted_;
}

std::unique_ptr<Region> LeaseAllocator::Map(const v1::LeaseInfo& info) {
  auto region = std::make_unique<Region>();
  region->info = {.id = info.id(),
                  .byte_size = info.byte_size(),
                  .memory = static_cast<Memory>(info.memory()),
                  .path = info.path(),
                  .device = info.device(),
                  .fallback_reason = info.fallback_reason(),
                  .cuda_ipc_handle = info.cuda_ipc_handle()};
  region->pins = &session_.pins();
  try {
    if (info.memory() == v1::MEMORY_KIND_CUDA) {
      region->gpu = &Gpu::ByUuid(info.device());
      region->memory = region->gpu->Import(info.cuda_ipc_handle(), info.cuda_ipc_advice());
      ++imports_;
    } else {
      region->memory = MapFile(info.path(), info.byte_size(), Whose::kOurs);
    }
  } catch (const Error&) {
    Forget(info.id());
    SendRelease(info.id());
    throw;
  }
  return region;
}

Hold LeaseAllocator::Lend(std::unique_ptr<Region> region) {
  return {region.release(),
          [session = session_.shared_from_this(), forks = ForkCount()](Region* lent) {
            std::unique_ptr<Region> returned(lent);
            if (!returned->origin.inherited()) {
              session->leases().GiveBack(std::move(returned), ForkCount() != forks);
            }
          }};
}

// A child that was forked meanwhile has views of the region, which must show no later request.
void LeaseAllocator::GiveBack(std::unique_ptr<Region> region, bool forked_meanwhile) {
  if (region->exposed && Connection::OnOwnThread()) {
    region->reusable = region->reusable && !forked_meanwhile;
    const std::scoped_lock lock(mutex_);
    put_off_.push_back(std::move(region));
    return;
  }
  region->AwaitCallersWork();
  if (forked_meanwhile || waiting_ > 0 || !region->reusable ||
      !session_.pins().IsClean(region->info.id)) {
    Release(std::move(region));
    return;
  }
  region->private_copy.Drop();
  Release(cache_.Put(std::move(region)));
  ScheduleExpiry();
}

void LeaseAllocator::FinishPutOff() {
  Regions regions;
  if (!Connection::OnOwnThread()) {
    const std::scoped_lock lock(mutex_);
    regions.swap(put_off_);
  }
  for (std::unique_ptr<Region>& region : regions) {
    GiveBack(std::move(region), /*forked_meanwhile=*/false);
  }
}

void LeaseAllocator::Release(std::unique_ptr<Region> region) {
  const std::uint64_t id = region->info.id;
  const bool imported = region->gpu != nullptr;
  region.reset();
  Forget(id);
  // The daemon keeps GPU memory and a failed ensemble's inputs until this, even after the session.
  SendRelease(id);
  if (imported) {
    session_.connection().DrainIfStopped();
    --imports_;
  }
}

void LeaseAllocator::Release(Regions regions) {
  for (std::unique_ptr<Region>& region : regions) {
    Release(std::move(region));
  }
}

void LeaseAllocator::Forget(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  granted_.erase(id);
  session_.pins().Forget(id);
}

void LeaseAllocator::SendRelease(std::uint64_t id) {
  v1::ReleaseRequest request;
  request.set_session(session_.token());
  request.set_lease_id(id);
  session_.connection().Release({"Release", request});
}

// Sets the alarm at most once for each idle period, so that a busy loop never wakes the thread.
void LeaseAllocator::ScheduleExpiry() {
  if (expiry_scheduled_) {
    return;
  }
  const std::optional<Deadline> expiry = cache_.NextExpiry();
  if (expiry && !expiry_scheduled_.exchange(true)) {
    session_.connection().SetAlarm(*expiry, [this] {
      Release(cache_.TakeExpired());
      expiry_scheduled_ = false;
      ScheduleExpiry();
    });
  }
}

void LeaseAllocator::Trim() {
  Release(cache_.TakeAll());
}

void LeaseAllocator::Lose(std::uint64_t id, const Error& cause) {
  if (const std::scoped_lock lock(mutex_); granted_.contains(id)) {
    session_.pins().Lose(id, cause);
  }
  Release(cache_.TakeLease(id));
}

void LeaseAllocator::Lose(const v1::LeasesLost& event) {
  for (const std::uint64_t id : event.lease_ids()) {
    Lose(id, FromWire(event.error()));
  }
}

void LeaseAllocator::LoseAllBut(const v1::SessionOpened& opened) {
  Granted missing = granted();
  for (const std::uint64_t id : opened.lease_ids()) {
    missing.erase(id);
  }
  for (const auto& [id, memory] : missing) {
    Lose(id, Refusal(Reason::kLeaseLost, "lease " + std::to_string(id) +
                                             " did not survive the daemon's restart. Lease anew."));
  }
}

void LeaseAllocator::End(const Error& cause) {
  Close();
  session_.pins().End(cause);
  for (const auto& [id, memory] : granted()) {
    if (memory == v1::MEMORY_KIND_CUDA) {
      Lose(id, cause);
    }
  }
}

void LeaseAllocator::Close() {
  Release(cache_.Close());
}

}  // namespace tensorlease::internal
