// Where a lease waits until it fits its quotas.
//
// The first lease that waits for a limit is owed its turn, so later ones pass it only while they
// leave it room: together they may hold what it does not need. Beyond that they wait behind it,
// except that a small one is never refused on its account, and is delayed for a moment at most.
// A lease that waits for its own session's or user's limit holds up no one else.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "base/scheduler.h"
#include "broker/quota/quotas.h"
#include "broker/session/session.h"

namespace tensorlease::daemon {

// How long a lease may wait for room: by default, not at all.
struct WaitLimit {
  bool HasGivenUp() const { return given_up && given_up(); }

  TimePoint deadline;
  // Whether its caller has gone. It may be null.
  std::function<bool()> given_up;
};

class WaitingRoom {
 public:
  // How often whatever sends no signal is looked at: deadlines, callers, the free space.
  static constexpr Duration kPollInterval = std::chrono::milliseconds(25);

  WaitingRoom(Scheduler& scheduler, const SessionIndex& sessions)
      : scheduler_(scheduler), sessions_(sessions) {}

  // Calls `done` at once if the bill fits, or never can.
  void Enter(std::shared_ptr<Session> owner, Function<Bill()> draw_up_bill, WaitLimit wait_limit,
             Done<Charges> done);

  // Draws up each bill anew.
  void LimitsChanged();

  // From now on, a lease that would have to wait is refused with `cause`.
  void Close(const Error& cause);

  // Something has been refunded.
  void Review();

  // Asks the sessions that count towards a limit of `needy` to empty their pools.
  void AskForTrim(const Session& needy, Demand::Scope scope);

  bool IsEmpty() const { return waiters_.empty(); }
  uint32_t CountWaitingFor(const Account& account) const;

 private:
  struct Waiter {
    std::shared_ptr<Session> owner;
    Function<Bill()> draw_up_bill;
    Bill bill;
    WaitLimit wait_limit;
    Done<Charges> done;
    TimePoint arrived;
    // For each account that it has been first in line for, what later leases hold of it.
    std::map<const Account*, std::shared_ptr<Account>> passed_by;
  };
  // The first waiter for one account.
  struct FirstInLine {
    uint64_t amount = 0;
    Account& passed_by;
  };
  using Lines = std::map<const Account*, FirstInLine>;

  // Nothing if it must wait on. `lines` has the accounts that earlier waiters wait for.
  std::optional<Result<Charges>> Judge(Waiter& waiter, Lines& lines);
  bool MayPass(const Waiter& waiter, const Demand& demand, const FirstInLine& first) const;
  bool WaitsOnlyForStagingMemory(const Waiter& waiter, const Demand& obstacle) const;
  Account& PassedBy(Waiter& waiter, const Account* account);

  Scheduler& scheduler_;
  const SessionIndex& sessions_;
  std::list<Waiter> waiters_;
  // Keeps each account of `passed_by` for the charges that outlast its waiter.
  std::vector<std::shared_ptr<Account>> passing_accounts_;
  Timer next_review_;
  std::optional<Error> closed_;
};

}  // namespace tensorlease::daemon
