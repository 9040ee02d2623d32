#include "broker/quota/quotas.h"

#include <algorithm>

#include "base/text.h"
#include "broker/lease/lease_terms.h"

namespace tensorlease::daemon {
namespace {

using Scope = Demand::Scope;

struct ResourceTraits {
  std::optional<uint64_t> Quota::* limit;
  const char* key;
  // The action to name in a refusal. Null for memory, whose refusal gives a size instead.
  const char* action;
};

// In the order of Resource.
constexpr auto kResources = std::to_array<ResourceTraits>({
    {&Quota::memory, "memory", nullptr},
    {&Quota::gpu_memory, "gpu_memory", nullptr},
    {&Quota::leases, "leases", "take another lease"},
    {&Quota::sessions, "sessions", "open another session"},
    {&Quota::requests, "requests", "take another request"},
    {&Quota::sequences, "sequences", "start another sequence"},
});

}  // namespace

Error Demand::Refusal() const {
  const ResourceTraits& traits = kResources.at(static_cast<size_t>(resource));
  const uint64_t most = limit.value_or(kTooLarge);
  if (scope == Scope::kGpu) {
    return MakeError(
        v1::REASON_OUT_OF_MEMORY,
        "cannot lease {} on {}: {} of its limit of {} is in use. Release leases, or raise "
        "cuda.limit in the daemon's configuration",
        FormatBytes(amount), *name, FormatBytes(account->Used()), FormatBytes(most));
  }
  std::string holder = "all clients hold";
  std::string section = "total";
  if (scope != Scope::kTotal) {
    const char* who = scope == Scope::kUser ? "user" : "session";
    holder = fmt::format("this {} holds", who);
    section = name ? fmt::format("{}s.{}", who, Printable(*name)) : fmt::format("per_{}", who);
  }
  const std::string key = fmt::format("limits.{}.{}", section, traits.key);
  if (traits.action != nullptr) {
    return MakeError(v1::REASON_QUOTA_EXCEEDED, "cannot {}: {} {}, and {} is {}", traits.action,
                     holder, account->Used(), key, most);
  }
  const bool follows_host = scope == Scope::kTotal && resource == Resource::kMemory;
  const std::string advice = fmt::format(
      ". Unless it is set, that follows the size of /dev/shm and the daemon's memory limit. To "
      "enlarge /dev/shm, {}",
      kHowToEnlargeShm);
  return MakeError(v1::REASON_OUT_OF_MEMORY, "cannot lease {}: {} {}, and {} is {}{}",
                   FormatBytes(amount), holder, FormatBytes(account->Used()), key,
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

void Quotas::CountRefusal(const LeaseTerms& terms, TimePoint now) {
  PoolUse& use = pools_[terms.pool.name];
  ++use.refused;
  const auto exceeds_own_quota = [](const Demand& demand) {
    return demand.scope <= Scope::kUser && !demand.Fits();
  };
  if (std::ranges::none_of(ForLease(terms), exceeds_own_quota)) {
    const Session& owner = *terms.owner;
    use.last_refused = {now, owner.id, owner.name, owner.caller, terms.AllocatedBytes()};
  }
}

void Quotas::AddDemands(Resource resource, uint64_t amount, uint32_t uid, Session* session,
                        Bill& bill) {
  const auto limit = kResources.at(static_cast<size_t>(resource)).limit;
  const auto add = [&](Usage& usage, Scope scope, const Quota& usual) {
    bill.push_back({&usage.Of(resource), resource, amount, usual.*limit, scope});
  };
  const auto override_from = [&](const auto& overrides, const std::string& name) {
    const auto named = overrides.find(name);
    if (named != overrides.end() && named->second.*limit) {
      bill.back().limit = named->second.*limit;
      bill.back().name = name;
    }
  };
  if (session != nullptr) {
    add(session->usage, Scope::kSession, limits_.per_session);
    override_from(limits_.sessions, session->name);
  }
  add(users_[uid], Scope::kUser, limits_.per_user);
  override_from(limits_.users, limits_.users.empty() ? "" : std::to_string(uid));
  add(total_, Scope::kTotal, limits_.total);
}

Bill Quotas::ForOne(Resource resource, uint32_t uid, Session* session) {
  Bill bill;
  bill.reserve(3);
  AddDemands(resource, 1, uid, session, bill);
  return bill;
}

Bill Quotas::ForLease(const LeaseTerms& terms) {
  const Pool& pool = terms.pool;
  Session& owner = *terms.owner;
  const Resource memory = MemoryOf(pool);
  const uint64_t bytes = terms.AllocatedBytes();
  Bill bill = ForOne(Resource::kLeases, owner.caller.uid, &owner);
  AddDemands(memory, bytes, owner.caller.uid, &owner, bill);
  if (terms.is_borrowed) {
    // Borrowed bytes do not count towards the total. The daemon did not allocate them, and many
    // sessions may lend the same file.
    bill.pop_back();
  } else {
    PoolUse& use = pools_[pool.name];
    if (pool.limit != 0) {
      use.limit = pool.limit;
    }
    bill.push_back({&use.bytes, memory, bytes, use.limit, Scope::kGpu, pool.name});
  }
  std::ranges::sort(bill, {},
                    [](const Demand& demand) { return std::pair(demand.scope, demand.resource); });
  return bill;
}

}  // namespace tensorlease::daemon
