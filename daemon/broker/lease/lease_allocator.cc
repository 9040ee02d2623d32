#include "broker/lease/lease_allocator.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "broker/lease/staging.h"

namespace tensorlease::daemon {
namespace {

using Leased = Result<std::shared_ptr<Region>>;

// Whether GPU memory cannot be shared at all, as opposed to being full.
bool CannotShareGpu(const Leased& leased) {
  return !leased && (leased.error().reason() == v1::REASON_MEMORY_UNAVAILABLE ||
                     leased.error().reason() == v1::REASON_REGISTRATION_FAILED);
}

v1::Refusal Describe(const Quotas::Refused& refused, const Caller& caller, TimePoint now) {
  v1::Refusal refusal;
  refusal.set_age_ms(Milliseconds(now - refused.when));
  refusal.set_byte_size(refused.byte_size);
  if (caller.MaySee(refused.caller)) {
    refusal.set_session_id(Number(refused.session));
    refusal.set_session_name(refused.name);
  }
  return refusal;
}

}  // namespace

// An attempt to allocate one lease from one pool.
struct LeaseAllocator::Attempt {
  LeaseTerms terms;
  WaitLimit wait_limit;
  Granted granted;
  std::unique_ptr<Backing> borrowed;
  Timer retry;
};

WaitLimit LeaseAllocator::Waiting(Duration wait, std::function<bool()> given_up) const {
  constexpr Duration kTimeToTrim = std::chrono::milliseconds(250);
  return {.deadline = context_.scheduler.Now() + std::max(wait, kTimeToTrim),
          .given_up = std::move(given_up)};
}

void LeaseAllocator::Lease(const Requester& requester, const v1::Placement& placement,
                           uint64_t byte_size, Granted granted) {
  if (placement.memory() == v1::MEMORY_KIND_CUDA) {
    LeaseOnGpu(requester, placement.device(), byte_size, std::move(granted));
  } else if (placement.memory() == v1::MEMORY_KIND_AUTO) {
    LeaseOnGpu(requester, placement.device(), byte_size,
               [this, requester, byte_size, granted = std::move(granted)](Leased leased) mutable {
                 if (CannotShareGpu(leased)) {
                   LeaseOnHost(requester, byte_size, leased.error().message(), std::move(granted));
                 } else {
                   granted(std::move(leased));
                 }
               });
  } else {
    LeaseOnHost(requester, byte_size, "", std::move(granted));
  }
}

void LeaseAllocator::LeaseOnHost(const Requester& requester, uint64_t byte_size,
                                 std::string fallback_reason, Granted granted) {
  LeaseTerms terms = HostTerms(requester.session, byte_size);
  terms.fallback_reason = std::move(fallback_reason);
  terms.register_meanwhile = requester.register_meanwhile;
  Try(std::make_shared<Attempt>(
      Attempt{std::move(terms), requester.wait_limit, std::move(granted)}));
}

void LeaseAllocator::LeaseOnGpu(const Requester& requester, const std::string& device,
                                uint64_t byte_size, Granted granted) {
  cuda_asked_for_ = true;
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
  auto on_located = [this, requester, byte_size,
                     opened = std::move(opened)](Result<Pool> pool) mutable {
    if (!pool) {
      opened(Forward(pool));
      return;
    }
    LeaseTerms terms = {
        .owner = requester.session, .source = &cuda_, .pool = *pool, .byte_size = byte_size};
    Try(std::make_shared<Attempt>(
        Attempt{std::move(terms), requester.wait_limit, std::move(opened)}));
  };
  cuda_.workers.Offload([this, device] { return cuda_.memory.Locate(device); },
                        std::move(on_located));
}

LeaseTerms LeaseAllocator::HostTerms(const std::shared_ptr<Session>& owner,
                                     uint64_t byte_size) const {
  return {.owner = owner,
          .source = &host_,
          .pool = host_.memory.Locate("").value(),
          .byte_size = byte_size};
}

LeaseTerms LeaseAllocator::TermsOf(const std::shared_ptr<Session>& owner,
                                   const ClientMemory& memory) const {
  const RegionAddress& address = memory.backing->Address();
  LeaseTerms terms = HostTerms(owner, address.byte_size);
  terms.same_file = memory.same_file;
  if (address.kind != v1::MEMORY_KIND_HOST) {
    // The daemon knows a borrowed GPU only by the upstream's number for it.
    terms.pool = {.kind = address.kind, .name = fmt::format("cuda:{}", address.upstream_ordinal)};
  }
  return terms;
}

void LeaseAllocator::Borrow(const std::shared_ptr<Session>& owner, ClientMemory memory,
                            Granted granted) {
  if (const std::string& handle = memory.backing->Address().ipc_handle; !handle.empty()) {
    if (Result<> allowed = regions_.CheckMayLend(handle, owner->caller.uid); !allowed) {
      granted(Forward(allowed));
      return;
    }
  }
  Try(std::make_shared<Attempt>(Attempt{.terms = TermsOf(owner, memory),
                                        .wait_limit = Waiting({}, nullptr),
                                        .granted = std::move(granted),
                                        .borrowed = std::move(memory.backing)}));
}

void LeaseAllocator::AddStagingMemory(const std::shared_ptr<Session>& owner, uint64_t byte_size) {
  const std::optional<uint64_t> size =
      SizeOfNextStagingMemory(*owner, byte_size, context_.scheduler.Now());
  if (!size || !context_.waiting_room.IsEmpty()) {
    return;
  }
  LeaseTerms terms = HostTerms(owner, *size);
  terms.is_staging = true;
  const Bill bill = BillFor(terms);
  const auto leaves_half = [](const Demand& demand) {
    return Add(demand.account->Used(), demand.amount) <= demand.limit.value_or(kTooLarge) / 2;
  };
  if (!std::ranges::all_of(bill, leaves_half)) {
    return;
  }
  Charges charges = Pay(bill);
  auto on_opened = [this, owner](const Leased& opened) {
    if (opened) {
      (*opened)->ReleaseAfter(kStagingIdleLimit);
    } else {
      owner->next_staging = std::max(owner->next_staging, context_.scheduler.Now() + kStagingPause);
    }
  };
  regions_.Add(std::move(terms), std::move(charges))->Open(nullptr, std::move(on_opened));
}

Bill LeaseAllocator::BillFor(const LeaseTerms& terms) {
  return terms.same_file != nullptr
             ? context_.quotas.ForClientMemory(*terms.owner, terms.pool, terms.AllocatedBytes())
             : context_.quotas.ForLease(*terms.owner, terms.pool, terms.AllocatedBytes());
}

void LeaseAllocator::Try(const std::shared_ptr<Attempt>& attempt) {
  // No machine has this much memory, and smaller sizes cannot overflow the accounts.
  constexpr uint64_t kAbsurdSize = uint64_t{1} << 48;
  const LeaseTerms& terms = attempt->terms;
  if (terms.AllocatedBytes() > kAbsurdSize) {
    Refuse(*attempt, MakeError(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: no {} has that much",
                               FormatBytes(terms.byte_size),
                               terms.pool.name == kHostPool ? "/dev/shm" : "GPU"));
    return;
  }
  auto on_room = [this, attempt](Result<Charges> charges) {
    if (charges) {
      regions_.Add(attempt->terms, std::move(*charges))
          ->Open(std::move(attempt->borrowed),
                 std::bind_front(&LeaseAllocator::OnOpened, this, attempt));
    } else {
      Refuse(*attempt, charges.error());
    }
  };
  const auto draw_up_bill = [this, &terms] { return BillFor(terms); };
  context_.waiting_room.Enter(terms.owner, draw_up_bill, attempt->wait_limit, std::move(on_room));
}

void LeaseAllocator::OnOpened(const std::shared_ptr<Attempt>& attempt, Leased opened) {
  if (opened) {
    attempt->granted(std::move(opened));
  } else if (opened.error().reason() == v1::REASON_OUT_OF_MEMORY &&
             context_.scheduler.Now() < attempt->wait_limit.deadline) {
    // The quotas allow the lease, but other programs have filled the device.
    context_.waiting_room.AskForTrim(*attempt->terms.owner, Demand::Scope::kTotal);
    attempt->retry =
        context_.scheduler.After(2 * WaitingRoom::kPollInterval, [this, attempt] { Try(attempt); });
  } else {
    Refuse(*attempt, opened.error());
  }
}

void LeaseAllocator::Refuse(Attempt& attempt, const Error& refusal) {
  if (refusal.reason() == v1::REASON_OUT_OF_MEMORY ||
      refusal.reason() == v1::REASON_QUOTA_EXCEEDED) {
    context_.quotas.CountRefusal(attempt.terms.pool, *attempt.terms.owner,
                                 attempt.terms.AllocatedBytes(), context_.scheduler.Now());
    context_.events.Add(*attempt.terms.owner, "was refused: " + refusal.message());
  }
  attempt.granted(Failure(refusal));
}

void LeaseAllocator::LeaseAll(const Requester& requester, std::vector<v1::LayoutPart> parts,
                              Done<v1::LeaseResponse> done, v1::LeaseResponse so_far) {
  if (so_far.leases_size() == std::ssize(parts)) {
    done(std::move(so_far));
    return;
  }
  const v1::LayoutPart part = parts[so_far.leases_size()];
  auto on_leased = [this, requester, parts = std::move(parts), so_far = std::move(so_far),
                    done = std::move(done)](Leased leased) mutable {
    if (!leased) {
      for (const v1::LeaseInfo& lease : so_far.leases()) {
        requester.session->FindLease(lease.id()).map([](const auto& made) { made->Release(); });
      }
      done(Forward(leased));
      return;
    }
    *so_far.add_leases() = (*leased)->Info();
    LeaseAll(requester, std::move(parts), std::move(done), std::move(so_far));
  };
  Lease(requester, part.placement(), part.byte_size(), std::move(on_leased));
}

Result<> LeaseAllocator::Adopt(const std::shared_ptr<Session>& owner, const saved::Lease& lease,
                               ClientMemory memory) {
  LeaseTerms terms = memory.backing ? TermsOf(owner, memory) : HostTerms(owner, lease.byte_size());
  terms.fallback_reason = lease.fallback_reason();
  if (memory.backing == nullptr) {
    if (lease.file().empty()) {
      return Fail(v1::REASON_LEASE_LOST, "{}", kGpuMemoryEnds);
    }
    auto backing = host_.memory.Adopt({.pool = terms.pool,
                                       .name = lease.file(),
                                       .byte_size = terms.AllocatedBytes(),
                                       .uid = owner->caller.uid},
                                      lease.inode());
    RETURN_IF_ERROR(backing);
    memory.backing = std::move(*backing);
  }
  Charges charges = Pay(BillFor(terms));
  regions_.Add(std::move(terms), std::move(charges), &lease)->Adopt(std::move(memory.backing));
  return {};
}

void LeaseAllocator::Report(const Caller& caller, bool brief, v1::GetStatusResponse& status) const {
  std::map<std::string, uint64_t> draining = regions_.Report(caller, brief, status);
  const auto report_pool = [&](const std::string& name, const Quotas::PoolUse& use) {
    v1::MemoryStatus& memory = *status.add_memory();
    memory.set_name(name);
    memory.set_limit_bytes(use.limit.value_or(0));
    memory.set_leased_bytes(use.bytes.Used() - draining[name]);
    memory.set_draining_bytes(draining[name]);
    memory.set_refused(use.refused);
    memory.set_waiting(context_.waiting_room.CountWaitingFor(use.bytes));
    if (use.last_refused) {
      *memory.mutable_last_refusal() =
          Describe(*use.last_refused, caller, context_.scheduler.Now());
    }
  };
  report_pool(kHostPool, context_.quotas.Pools().at(kHostPool));
  for (const auto& [name, use] : context_.quotas.Pools()) {
    if (name != kHostPool) {
      report_pool(name, use);
    }
  }
  status.set_cuda_asked_for(cuda_asked_for_);
  const std::string problem = cuda_.memory.Problem();
  status.set_cuda_unavailable(problem.empty() ? cuda_problem_ : problem);
}

}  // namespace tensorlease::daemon
