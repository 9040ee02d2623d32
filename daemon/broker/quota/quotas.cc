#include "broker/quota/quotas.h"

#include <algorithm>

#include "base/text.h"
#include "broker/arithmetic.h"
#include "broker/quota/shm_advice.h"
#include "broker/session/session.h"

namespace tensorlease::daemon {
namespace {

using Scope = Demand::Scope;

struct ResourceTraits {
  std::optional<uint64_t> Quota::* limit;
  const char* key;
  // The action to name in a refusal. Null for memory, whose refusal gives a size instead.
  const char* action;
};

const ResourceTraits& TraitsOf(Resource resource) {
  static constexpr auto kTraits = std::to_array<ResourceTraits>({
      {&Quota::memory, "memory", nullptr},
      {&Quota::gpu_memory, "gpu_memory", nullptr},
      {&Quota::leases, "leases", "take another lease"},
      {&Quota::sessions, "sessions", "open another session"},
      {&Quota::requests, "requests", "take another request"},
      {&Quota::sequences, "sequences", "start another sequence"},
  });
  return kTraits.at(static_cast<size_t>(resource));
}

// Gives the demand the limit of the override with this name, or else the usual one.
void ChooseLimit(const Quota& usual, const std::map<std::string, Quota>& overrides,
                 const std::string& name, Demand& demand) {
  const auto limit = TraitsOf(demand.resource).limit;
  const auto named = overrides.find(name);
  const bool overridden = named != overrides.end() && named->second.*limit;
  demand.limit = (overridden ? named->second : usual).*limit;
  demand.name = overridden ? std::optional(name) : std::nullopt;
}

std::string SectionOf(const Demand& demand) {
  if (demand.scope == Scope::kTotal) {
    return "total";
  }
  const char* holder = demand.scope == Scope::kUser ? "user" : "session";
  return !demand.name ? fmt::format("per_{}", holder)
                      : fmt::format("{}s.{}", holder, Printable(*demand.name));
}

const char* HolderOf(Scope scope) {
  if (scope == Scope::kTotal) {
    return "all clients hold";
  }
  return scope == Scope::kUser ? "this user holds" : "this session holds";
}

Resource MemoryOf(const Pool& pool) {
  return pool.kind == v1::MEMORY_KIND_HOST ? Resource::kMemory : Resource::kGpuMemory;
}

}  // namespace

bool Demand::Fits() const {
  return !limit || Add(account->Used(), amount) <= *limit;
}

Error Demand::Refusal() const {
  const ResourceTraits& traits = TraitsOf(resource);
  const uint64_t most = limit.value_or(kTooLarge);
  if (scope == Scope::kGpu) {
    return MakeError(
        v1::REASON_OUT_OF_MEMORY,
        "cannot lease {} on {}: {} of its limit of {} is in use. Release leases, or raise "
        "cuda.limit in the daemon's configuration",
        FormatBytes(amount), *name, FormatBytes(account->Used()), FormatBytes(most));
  }
  const std::string key = fmt::format("limits.{}.{}", SectionOf(*this), traits.key);
  if (traits.action != nullptr) {
    return MakeError(v1::REASON_QUOTA_EXCEEDED, "cannot {}: {} {}, and {} is {}", traits.action,
                     HolderOf(scope), account->Used(), key, most);
  }
  const bool follows_host = scope == Scope::kTotal && resource == Resource::kMemory;
  const std::string advice = fmt::format(
      ". Unless it is set, that follows the size of /dev/shm and the daemon's memory limit. To "
      "enlarge /dev/shm, {}",
      kHowToEnlargeShm);
  return MakeError(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {} {}, and {} is {}{}",
                   FormatBytes(amount), HolderOf(scope), FormatBytes(account->Used()), key,
                   FormatBytes(most), follows_host ? advice : "");
}

Charges Pay(const Bill& bill) {
  Charges charges;
  charges.reserve(bill.size());
  for (const Demand& demand : bill) {
    charges.emplace_back(*demand.account, demand.amount);
  }
  return charges;
}

Result<Charges> PayIfItFits(const Bill& bill) {
  const auto excess = std::ranges::find_if_not(bill, &Demand::Fits);
  if (excess != bill.end()) {
    return Failure(excess->Refusal());
  }
  return Pay(bill);
}

Quotas::Quotas(const LimitsConfig& limits) : limits_(limits) {
  LimitsChanged();
}

void Quotas::CountRefusal(const Pool& pool, Session& session, uint64_t bytes, TimePoint now) {
  PoolUse& use = pools_[pool.name];
  ++use.refused;
  const auto exceeds_own_quota = [](const Demand& demand) {
    return demand.scope <= Scope::kUser && !demand.Fits();
  };
  if (std::ranges::none_of(ForLease(session, pool, bytes), exceeds_own_quota)) {
    use.last_refused = {.when = now,
                        .session = session.id,
                        .name = session.name,
                        .caller = session.caller,
                        .byte_size = bytes};
  }
}

void Quotas::AddDemands(Resource resource, uint64_t amount, uint32_t uid, Session* session,
                        Bill& bill) {
  const auto add = [&](Usage& usage, Scope scope) -> Demand& {
    return bill.emplace_back(Demand{
        .account = &usage.Of(resource), .resource = resource, .amount = amount, .scope = scope});
  };
  if (session != nullptr) {
    ChooseLimit(limits_.per_session, limits_.sessions, session->name,
                add(session->usage, Scope::kSession));
  }
  ChooseLimit(limits_.per_user, limits_.users, limits_.users.empty() ? "" : std::to_string(uid),
              add(users_[uid], Scope::kUser));
  add(total_, Scope::kTotal).limit = limits_.total.*TraitsOf(resource).limit;
}

Bill Quotas::ForOne(Resource resource, uint32_t uid, Session* session) {
  Bill bill;
  bill.reserve(3);
  AddDemands(resource, 1, uid, session, bill);
  return bill;
}

Bill Quotas::ForLease(Session& owner, const Pool& pool, uint64_t allocated_bytes) {
  const bool on_host = pool.kind == v1::MEMORY_KIND_HOST;
  const Resource memory = MemoryOf(pool);
  Bill bill;
  AddDemands(memory, allocated_bytes, owner.caller.uid, &owner, bill);
  AddDemands(Resource::kLeases, 1, owner.caller.uid, &owner, bill);

  auto& [name, use] = *pools_.try_emplace(pool.name).first;
  if (pool.limit != 0) {
    use.limit = pool.limit;
  }
  // The total above already limits host memory, so the host's pool only counts usage.
  bill.push_back({.account = &use.bytes,
                  .resource = memory,
                  .amount = allocated_bytes,
                  .limit = on_host ? std::nullopt : use.limit,
                  .scope = Scope::kGpu,
                  .name = name});
  std::ranges::sort(bill, {},
                    [](const Demand& demand) { return std::pair(demand.scope, demand.resource); });
  return bill;
}

Bill Quotas::ForClientMemory(Session& owner, const Pool& pool, uint64_t bytes) {
  Bill bill;
  AddDemands(MemoryOf(pool), bytes, owner.caller.uid, &owner, bill);
  std::erase_if(bill, [](const Demand& demand) { return demand.scope == Scope::kTotal; });
  AddDemands(Resource::kLeases, 1, owner.caller.uid, &owner, bill);
  return bill;
}

}  // namespace tensorlease::daemon
