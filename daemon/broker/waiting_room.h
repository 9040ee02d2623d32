// Where a lease waits until it fits its quotas.
//
// Leases that are held up by the same limit are granted in order, so that small ones cannot starve
// a large one. One that waits for its own session's or user's limit holds up no one else.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <set>

#include "base/scheduler.h"
#include "broker/quotas.h"
#include "broker/session.h"

namespace tensorlease::daemon {

// How long a lease may wait for room: by default, not at all.
struct Patience {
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
  void Enter(std::shared_ptr<Session> owner, Function<Bill()> draw_up_bill, Patience patience,
             Done<Charges> done);

  // Draws up each bill anew.
  void LimitsChanged();

  // From now on, a lease that would have to wait is refused with `cause`.
  void Close(const Error& cause);

  // Something has been refunded.
  void Review();

  // Asks the sessions that count towards a limit of `needy` to empty their pools.
  void AskForTrim(const Session& needy, Demand::Scope scope);

  uint32_t CountWaitingFor(const Account& account) const;

 private:
  struct Waiter {
    std::shared_ptr<Session> owner;
    Function<Bill()> draw_up_bill;
    Bill bill;
    Patience patience;
    Done<Charges> done;
  };

  // Nothing if it must wait on. `contended` has the accounts that earlier waiters wait for.
  std::optional<Result<Charges>> Judge(const Waiter& waiter, std::set<const Account*>& contended);

  Scheduler& scheduler_;
  const SessionIndex& sessions_;
  std::list<Waiter> waiters_;
  Timer next_review_;
  std::optional<Error> closed_;
};

}  // namespace tensorlease::daemon
