// Limits on what is held at once: by a session, by a user, and in total.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "broker/arithmetic.h"
#include "broker/ids.h"
#include "broker/memory.h"
#include "broker/quota/account.h"
#include "config/config.h"

namespace tensorlease::daemon {

struct LeaseTerms;
struct Session;

enum class Resource : uint8_t { kMemory, kGpuMemory, kLeases, kSessions, kRequests, kSequences };

inline Resource MemoryOf(const Pool& pool) {
  return pool.kind == v1::MEMORY_KIND_HOST ? Resource::kMemory : Resource::kGpuMemory;
}

// What one session, one user or everyone holds.
class Usage {
 public:
  Account& Of(Resource resource) { return accounts_.at(static_cast<size_t>(resource)); }
  uint64_t Used(Resource resource) const {
    return accounts_.at(static_cast<size_t>(resource)).Used();
  }

 private:
  std::array<Account, 6> accounts_;
};

// An amount to be charged to one account.
struct Demand {
  enum class Scope : uint8_t { kSession, kUser, kGpu, kTotal };

  bool Fits() const { return !limit || Add(account->Used(), amount) <= *limit; }
  bool CouldEverFit() const { return !limit || amount <= *limit; }
  // Names the limit, its key in the configuration, and the usage.
  Error Refusal() const;

  Account* account = nullptr;
  Resource resource = Resource::kMemory;
  uint64_t amount = 0;
  std::optional<uint64_t> limit;
  Scope scope = Scope::kTotal;
  // The name of the override that the limit comes from, or of the GPU.
  std::optional<std::string> name;
};

// Demands that are met together or not at all, the narrowest scope first.
using Bill = std::vector<Demand>;
using Charges = std::vector<Charge>;

// Charges the bill even if it exceeds a limit.
Charges Pay(const Bill& bill);
Result<Charges> PayIfItFits(const Bill& bill);

class Quotas {
 public:
  struct Refused {
    TimePoint when;
    SessionId session = kNoSession;
    std::string name;
    Caller caller;
    uint64_t byte_size = 0;
  };
  struct PoolUse {
    // A GPU's limit. The total already limits host memory.
    std::optional<uint64_t> limit;
    Account bytes;
    uint64_t refused = 0;
    // The latest lease that was refused because the pool itself was full.
    std::optional<Refused> last_refused;
  };

  explicit Quotas(const LimitsConfig& limits) : limits_(limits) { pools_.try_emplace(kHostPool); }

  // `session` is null where there is none.
  Bill ForOne(Resource resource, uint32_t uid, Session* session);
  Bill ForLease(const LeaseTerms& terms);

  void CountRefusal(const LeaseTerms& terms, TimePoint now);
  const std::map<std::string, PoolUse>& Pools() const { return pools_; }

 private:
  void AddDemands(Resource resource, uint64_t amount, uint32_t uid, Session* session, Bill& bill);

  const LimitsConfig& limits_;
  Usage total_;
  std::map<uint32_t, Usage> users_;
  std::map<std::string, PoolUse> pools_;
};

}  // namespace tensorlease::daemon
