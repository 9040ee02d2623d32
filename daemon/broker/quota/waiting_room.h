// Queues leases until they fit their quotas.
//
// Later leases may overtake the first one that waits for a limit, but together they must leave it
// enough room. Otherwise they wait behind it. A small lease is an exception: it is only delayed
// briefly, and never refused for that reason. A lease that waits for its own session's or user's
// limit does not block anyone else.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "base/scheduler.h"
#include "broker/lease/lease_terms.h"
#include "broker/quota/quotas.h"

namespace tensorlease::daemon {

class WaitingRoom {
 public:
  // How often to check what sends no event: deadlines, callers that have gone, and free space.
  static constexpr Duration kPollInterval = std::chrono::milliseconds(25);

  WaitingRoom(Scheduler& scheduler, const SessionIndex& sessions, Quotas& quotas)
      : scheduler_(scheduler), sessions_(sessions), quotas_(quotas) {}

  // Calls `done` at once if the bill fits, or never can.
  void Enter(const LeaseOrder& order, Done<Charges> done);

  // Recomputes every waiter's bill.
  void LimitsChanged();

  // From now on, a lease that would have to wait is refused with `cause`.
  void Close(const Error& cause);

  // Call this after a refund, to admit the waiters that now fit.
  void Review();

  // Asks the sessions that count towards a limit of `needy` to empty their pools.
  void AskForTrim(const Session& needy, Demand::Scope scope);

  bool IsEmpty() const { return waiters_.empty(); }
  uint32_t CountWaitingFor(const Account& account) const;

 private:
  struct Waiter : LeaseOrder {
    Bill bill;
    Done<Charges> done;
    TimePoint arrived;
    // For each account on which this waiter has been first, the amount held by leases that overtook
    // it.
    std::map<const Account*, Account> passed_by;
  };
  // The first waiter for one account.
  struct FirstInLine {
    uint64_t amount = 0;
    Account& passed_by;
  };
  using Lines = std::map<const Account*, FirstInLine>;

  // Returns nothing if the waiter must keep waiting. `lines` has the first waiter of each account.
  std::optional<Result<Charges>> Judge(Waiter& waiter, Lines& lines);
  bool MayPass(const Waiter& waiter, const Demand& demand, const FirstInLine& first) const;
  bool WaitsOnlyForReclaiming(const Waiter& waiter, const Demand& obstacle) const;

  Scheduler& scheduler_;
  const SessionIndex& sessions_;
  Quotas& quotas_;
  std::list<Waiter> waiters_;
  // Keeps the accounts of `passed_by` alive, because their charges can outlive the waiter.
  std::multimap<const Account*, Account> passing_accounts_;
  Timer next_review_;
  std::optional<Error> closed_;
};

}  // namespace tensorlease::daemon
