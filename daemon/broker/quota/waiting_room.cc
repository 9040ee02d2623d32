#include "broker/quota/waiting_room.h"

#include <algorithm>
#include <vector>

#include "broker/arithmetic.h"
#include "broker/lease/staging.h"

namespace tensorlease::daemon {
namespace {

bool CountsTowards(const Session& session, const Session& needy, Demand::Scope scope) {
  return scope == Demand::Scope::kSession
             ? &session == &needy
             : scope != Demand::Scope::kUser || session.caller.uid == needy.caller.uid;
}

}  // namespace

void WaitingRoom::Enter(const LeaseOrder& order, Done<Charges> done) {
  Bill bill = quotas_.ForLease(order.terms);
  const auto hopeless = std::ranges::find_if_not(bill, &Demand::CouldEverFit);
  if (hopeless != bill.end()) {
    AskForTrim(*order.terms.owner, hopeless->scope);
    done(Failure(hopeless->Refusal()));
    return;
  }
  waiters_.push_back({order, std::move(bill), std::move(done), scheduler_.Now()});
  Review();
}

void WaitingRoom::LimitsChanged() {
  for (Waiter& waiter : waiters_) {
    waiter.bill = quotas_.ForLease(waiter.terms);
  }
  Review();
}

void WaitingRoom::Close(const Error& cause) {
  closed_ = cause;
  Review();
}

void WaitingRoom::Review() {
  // A callback may add waiters, so run the callbacks after the loop.
  std::vector<std::pair<Waiter, Result<Charges>>> decided;
  Lines lines;
  for (auto waiter = waiters_.begin(); waiter != waiters_.end();) {
    if (std::optional<Result<Charges>> verdict = Judge(*waiter, lines)) {
      passing_accounts_.merge(waiter->passed_by);
      decided.emplace_back(std::move(*waiter), std::move(*verdict));
      waiter = waiters_.erase(waiter);
    } else {
      ++waiter;
    }
  }
  std::erase_if(passing_accounts_, [](const auto& entry) { return entry.second.Used() == 0; });
  if (!waiters_.empty() && next_review_ == nullptr) {
    next_review_ = scheduler_.After(kPollInterval, [this] {
      next_review_.reset();
      Review();
    });
  }
  for (auto& [waiter, verdict] : decided) {
    waiter.done(std::move(verdict));
  }
}

std::optional<Result<Charges>> WaitingRoom::Judge(Waiter& waiter, Lines& lines) {
  if (waiter.terms.owner->ended) {
    return Failure(*waiter.terms.owner->ended);
  }
  if (waiter.given_up && waiter.given_up()) {
    return Fail(v1::REASON_CANCELLED, "the client left before its lease was granted");
  }
  const auto obstacle = std::ranges::find_if(waiter.bill, [&](const Demand& demand) {
    const auto line = lines.find(demand.account);
    return !demand.Fits() || (line != lines.end() && !MayPass(waiter, demand, line->second));
  });
  if (obstacle == waiter.bill.end()) {
    Charges charges = Pay(waiter.bill);
    for (const Demand& demand : waiter.bill) {
      if (const auto line = lines.find(demand.account); line != lines.end()) {
        charges.emplace_back(line->second.passed_by, demand.amount);
      }
    }
    return charges;
  }
  if (closed_) {
    return Failure(*closed_);
  }
  if (scheduler_.Now() >= waiter.deadline && !WaitsOnlyForReclaiming(waiter, *obstacle)) {
    Error refusal = obstacle->Refusal();
    if (obstacle->Fits()) {
      refusal.mutable_message()->append(". The room that is left is kept for an earlier lease");
    }
    return Failure(std::move(refusal));
  }
  if (!lines.contains(obstacle->account)) {
    lines.emplace(obstacle->account,
                  FirstInLine{obstacle->amount, waiter.passed_by[obstacle->account]});
    AskForTrim(*waiter.terms.owner, obstacle->scope);
  }
  return std::nullopt;
}

// A client cannot hurry memory that is being freed, so do not refuse its lease for that memory.
bool WaitingRoom::WaitsOnlyForReclaiming(const Waiter& waiter, const Demand& obstacle) const {
  // A hung request or upstream may hold it forever, so bound the wait.
  constexpr Duration kLongestWait = std::chrono::seconds(30);
  if (obstacle.Fits() || scheduler_.Now() >= waiter.arrived + kLongestWait) {
    return false;
  }
  uint64_t reclaimable = 0;
  for (const std::shared_ptr<Session>& session : sessions_.All()) {
    if (CountsTowards(*session, *waiter.terms.owner, obstacle.scope)) {
      reclaimable += session->reclaimable.Used(obstacle.resource);
    }
  }
  return Add(obstacle.account->Used(), obstacle.amount) <= Add(*obstacle.limit, reclaimable);
}

bool WaitingRoom::MayPass(const Waiter& waiter, const Demand& demand,
                          const FirstInLine& first) const {
  constexpr uint64_t kSmallPerLimit = 64;
  constexpr Duration kLongestDelay = std::chrono::milliseconds(100);
  const uint64_t limit = demand.limit.value_or(kTooLarge);
  const uint64_t passed = first.passed_by.Used();
  if (first.amount + passed + demand.amount <= limit) {
    return true;
  }
  if (demand.amount > limit / kSmallPerLimit) {
    return false;
  }
  // If only later leases block the first waiter, delay small ones so that they cannot starve it.
  const bool delay_helps = first.amount + demand.account->Used() <= limit + passed;
  return !delay_helps ||
         scheduler_.Now() >= std::min(waiter.arrived + kLongestDelay, waiter.deadline);
}

void WaitingRoom::AskForTrim(const Session& needy, Demand::Scope scope) {
  // A client that keeps asking for too much must not keep everyone busy.
  constexpr Duration kLeastInterval = std::chrono::milliseconds(100);
  v1::OpenSessionResponse event;
  event.mutable_trim();
  const TimePoint now = scheduler_.Now();
  for (const std::shared_ptr<Session>& session : sessions_.All()) {
    if (CountsTowards(*session, needy, scope) && !session->ended && !session->leases.empty() &&
        now >= session->next_trim) {
      session->next_trim = now + kLeastInterval;
      session->observer->Notify(event);
      ReleaseStagingMemory(*session, now + kStagingPause);
    }
  }
}

uint32_t WaitingRoom::CountWaitingFor(const Account& account) const {
  return std::ranges::count_if(waiters_, [&](const Waiter& waiter) {
    return std::ranges::count(waiter.bill, &account, &Demand::account) > 0;
  });
}

}  // namespace tensorlease::daemon
