#include "broker/request/model_queues.h"

#include <algorithm>
#include <limits>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// Twice the capacity keeps the next batch ready while one runs.
uint32_t GuessLimit(const Model& model) {
  constexpr uint32_t kLeast = 4;
  constexpr uint32_t kForUnknownCapacity = 64;
  return model.capacity == 0 ? kForUnknownCapacity : std::max(kLeast, 2 * model.capacity);
}

// Returns the priority that the upstream would use.
uint64_t EffectivePriority(const Model& model, uint64_t priority) {
  return priority >= 1 && priority <= model.priority_levels
             ? priority
             : std::max<uint64_t>(model.default_priority, 1);
}

}  // namespace

Result<std::unique_ptr<ModelQueues::Ticket>> ModelQueues::Join(const Model& model,
                                                               const Claim& claim) {
  const ModelConfig settings = SettingsFor(config_, model.info.name());
  Queue& queue = queues_[model.info.name()];
  queue.limit = settings.max_in_flight.value_or(GuessLimit(model));
  queue.is_strict = settings.max_in_flight || settings.max_queued;
  AdmitWaiting(queue);

  const bool must_wait = queue.in_flight >= queue.limit && (queue.is_strict || claim.may_expire);
  if (must_wait && settings.max_queued && queue.waiting.size() >= *settings.max_queued) {
    return Fail(v1::REASON_OVERLOADED,
                "model {} has {} requests in flight and {} waiting, which is its max_queued",
                Quoted(model.info.name()), queue.in_flight, queue.waiting.size());
  }
  auto ticket = std::make_unique<Ticket>(*this, queue, Position{claim.session, ++last_arrival_});
  if (must_wait) {
    ticket->priority_ = EffectivePriority(model, claim.priority);
    ticket->deadline_ = claim.deadline;
    queue.waiting.emplace(ticket->position_, ticket.get());
  } else {
    ticket->overtook_ = !queue.waiting.empty();
    Admit(queue, *ticket);
  }
  return ticket;
}

void ModelQueues::AdmitWaiting(Queue& queue) {
  while (queue.in_flight < queue.limit && !queue.waiting.empty()) {
    AdmitNext(queue);
  }
}

void ModelQueues::AdmitNext(Queue& queue) {
  Ticket& ticket = *queue.waiting.extract(ChooseNext(queue)).mapped();
  Admit(queue, ticket);
  if (ticket.on_admitted_) {
    scheduler_.Soon(std::exchange(ticket.on_admitted_, nullptr));
  }
}

// Picks the highest priority among the requests that can still be answered in time, with sessions
// taking turns. If none can, picks the one that comes closest.
ModelQueues::Line::iterator ModelQueues::ChooseNext(Queue& queue) const {
  const TimePoint likely_answer = scheduler_.Now() + queue.latency * 3 / 2;
  const auto rank = [&](const Line::iterator& entry) {
    const Ticket& ticket = *entry->second;
    const Duration shortfall = likely_answer - std::min(ticket.deadline_, likely_answer);
    return std::pair(shortfall, ticket.priority_);
  };
  const std::pair<Duration, uint64_t> unbeatable = {Duration(0), 1};

  auto next = queue.waiting.upper_bound({queue.served_last, std::numeric_limits<uint64_t>::max()});
  auto best = queue.waiting.end();
  for (size_t seen = 0; seen < queue.waiting.size(); ++seen, ++next) {
    if (next == queue.waiting.end()) {
      next = queue.waiting.begin();
    }
    if (best == queue.waiting.end() || rank(next) < rank(best)) {
      best = next;
    }
    if (rank(best) == unbeatable) {
      break;
    }
  }
  return best;
}

void ModelQueues::Admit(Queue& queue, Ticket& ticket) const {
  ++queue.in_flight;
  ticket.counts_ = true;
  queue.served_last = ticket.position_.first;
  ticket.admitted_at_ = scheduler_.Now();
}

void ModelQueues::Ticket::NoteReply() {
  constexpr int kSmoothing = 8;
  const Duration latency = queues_.scheduler_.Now() - admitted_at_.value();
  queue_.latency += (latency - queue_.latency) / kSmoothing;
  // Requests without a cap must not starve those that wait.
  if (overtook_ && !queue_.waiting.empty()) {
    queues_.AdmitNext(queue_);
  }
}

void ModelQueues::Ticket::NoteAbandoned() {
  if (!queue_.is_strict && std::exchange(counts_, false)) {
    --queue_.in_flight;
    queues_.AdmitWaiting(queue_);
  }
}

ModelQueues::Ticket::~Ticket() {
  if (counts_) {
    --queue_.in_flight;
    queues_.AdmitWaiting(queue_);
  } else if (!IsAdmitted()) {
    queue_.waiting.erase(position_);
  }
}

}  // namespace tensorlease::daemon
