#include "broker/request/model_queue.h"

#include <algorithm>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

constexpr size_t kMostLate = 8;

// Twice the capacity keeps the next batch ready while one runs.
uint32_t GuessLimit(const Model& model) {
  constexpr uint32_t kLeast = 4;
  constexpr uint32_t kForUnknownCapacity = 64;
  return model.capacity == 0 ? kForUnknownCapacity : std::max(kLeast, 2 * model.capacity);
}

}  // namespace

Result<std::unique_ptr<ModelQueue::Ticket>> ModelQueue::Join(const Model& model,
                                                             const ModelConfig& settings,
                                                             Claim claim) {
  const auto backoff = backoffs_.find(claim.session);
  if (backoff != backoffs_.end() && backoff->second.late.size() >= kMostLate) {
    if (backoff->second.pause_timer != nullptr) {
      backoff->second.waiting.push_back(std::move(claim.wake));
      return nullptr;
    }
    Pause(backoff->second);
  }
  limit_ = settings.max_in_flight.value_or(GuessLimit(model));
  is_strict_ = settings.max_in_flight || settings.max_queued;
  AdmitWaiting();

  const bool must_wait = in_flight_ >= limit_ && (is_strict_ || claim.may_expire);
  if (must_wait && settings.max_queued && waiting_.size() >= *settings.max_queued) {
    return Fail(v1::REASON_OVERLOADED,
                "model {} has {} requests in flight and {} waiting, which is its max_queued",
                Quoted(model.info.name()), in_flight_, waiting_.size());
  }
  // Use the priority that the upstream would.
  if (claim.priority == 0 || claim.priority > model.priority_levels) {
    claim.priority = std::max<uint64_t>(model.default_priority, 1);
  }
  auto ticket = std::make_unique<Ticket>(*this, std::move(claim));
  if (must_wait) {
    ticket->place_ = waiting_.emplace(ticket->claim_.session, ticket.get());
  } else {
    ticket->overtook_ = !waiting_.empty();
    Admit(*ticket);
  }
  return ticket;
}

void ModelQueue::AdmitWaiting() {
  while (in_flight_ < limit_ && !waiting_.empty()) {
    AdmitNext();
  }
}

// Picks the highest priority among the requests that can still be answered in time, with sessions
// taking turns. If none can, picks the one that comes closest.
void ModelQueue::AdmitNext() {
  const TimePoint likely_answer = scheduler_.Now() + latency_ * 3 / 2;
  const auto rank = [&](const Ticket* ticket) {
    const Duration shortfall = likely_answer - std::min(ticket->claim_.deadline, likely_answer);
    return std::pair(shortfall, ticket->claim_.priority);
  };
  const std::pair<Duration, uint64_t> unbeatable = {Duration(0), 1};

  auto next = waiting_.upper_bound(served_last_);
  Ticket* best = nullptr;
  for (size_t seen = 0; seen < waiting_.size(); ++seen, ++next) {
    if (next == waiting_.end()) {
      next = waiting_.begin();
    }
    if (best == nullptr || rank(next->second) < rank(best)) {
      best = next->second;
    }
    if (rank(best) == unbeatable) {
      break;
    }
  }
  waiting_.erase(best->place_);
  Admit(*best);
  scheduler_.Soon(std::move(best->claim_.wake));
}

void ModelQueue::Admit(Ticket& ticket) {
  ++in_flight_;
  served_last_ = ticket.claim_.session;
  ticket.state_ = Ticket::State::kInFlight;
  ticket.counts_ = true;
  ticket.admitted_ = scheduler_.Now();
}

void ModelQueue::Pause(Backoff& backoff) {
  using namespace std::chrono_literals;
  backoff.pause = std::clamp<Duration>(2 * backoff.pause, 1s, 30s);
  backoff.pause_timer = scheduler_.After(backoff.pause, [this, &backoff] { Resume(backoff); });
}

void ModelQueue::Resume(Backoff& backoff) {
  scheduler_.Wake(backoff.waiting);
  backoff.pause_timer.reset();
}

void ModelQueue::Forgive(SessionId session) {
  if (const auto forgiven = backoffs_.extract(session)) {
    Resume(forgiven.mapped());
  }
}

void ModelQueue::Ticket::NoteAbandoned() {
  if (state_ != State::kInFlight) {
    return;
  }
  state_ = State::kLate;
  if (!queue_.is_strict_) {
    StopCounting();
  }
  Backoff& backoff = queue_.backoffs_[claim_.session];
  backoff.late.insert(this);
  if (backoff.late.size() == kMostLate) {
    backoff.pause = {};
    queue_.Pause(backoff);
  }
}

void ModelQueue::Ticket::NoteDone(bool has_reply) {
  constexpr int kSmoothing = 8;
  if (std::exchange(state_, State::kDone) != State::kDone && has_reply) {
    queue_.latency_ += (queue_.scheduler_.Now() - admitted_ - queue_.latency_) / kSmoothing;
    // Requests without a cap must not starve those that wait.
    if (overtook_ && !queue_.waiting_.empty()) {
      queue_.AdmitNext();
    }
  }
  StopCounting();
}

void ModelQueue::Ticket::StopCounting() {
  if (std::exchange(counts_, false)) {
    --queue_.in_flight_;
    queue_.AdmitWaiting();
  }
}

ModelQueue::Ticket::~Ticket() {
  if (!IsAdmitted()) {
    queue_.waiting_.erase(place_);
  }
  StopCounting();
  const auto backoff = queue_.backoffs_.find(claim_.session);
  if (backoff == queue_.backoffs_.end() || backoff->second.late.erase(this) == 0) {
    return;
  }
  if (backoff->second.late.empty()) {
    queue_.Forgive(claim_.session);
  } else if (backoff->second.late.size() < kMostLate) {
    queue_.Resume(backoff->second);
  }
}

}  // namespace tensorlease::daemon
