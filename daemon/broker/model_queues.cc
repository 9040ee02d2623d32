#include "broker/model_queues.h"

#include <algorithm>
#include <limits>

#include "base/text.h"

namespace tensorlease::daemon {
namespace {

// Twice the capacity keeps the next batch ready while one runs.
uint32_t DefaultLimit(const Model& model) {
  constexpr uint32_t kLeast = 4;
  constexpr uint32_t kForUnknownCapacity = 64;
  return model.capacity == 0 ? kForUnknownCapacity : std::max(kLeast, 2 * model.capacity);
}

}  // namespace

Result<std::unique_ptr<ModelQueues::Ticket>> ModelQueues::Join(const Model& model,
                                                               SessionId session, Task admitted) {
  const ModelConfig settings = SettingsFor(config_, model.info.name());
  Queue& queue = queues_[model.info.name()];
  queue.limit = settings.max_in_flight.value_or(DefaultLimit(model));
  AdmitWaiting(queue);

  const bool has_room = queue.in_flight < queue.limit;
  if (!has_room && queue.waiting.size() >= settings.max_queued) {
    return Fail(v1::REASON_OVERLOADED,
                "model {} has {} requests in flight and {} waiting, which is its max_queued",
                Quoted(model.info.name()), queue.in_flight, queue.waiting.size());
  }
  auto ticket = std::make_unique<Ticket>(*this, queue, Position{session, ++last_arrival_});
  if (has_room) {
    ++queue.in_flight;
    queue.served_last = session;
  } else {
    ticket->on_admitted_ = std::move(admitted);
    queue.waiting.emplace(ticket->position_, ticket.get());
  }
  return ticket;
}

void ModelQueues::AdmitWaiting(Queue& queue) {
  while (queue.in_flight < queue.limit && !queue.waiting.empty()) {
    auto next =
        queue.waiting.upper_bound({queue.served_last, std::numeric_limits<uint64_t>::max()});
    if (next == queue.waiting.end()) {
      next = queue.waiting.begin();
    }
    queue.served_last = next->first.first;
    ++queue.in_flight;
    scheduler_.Soon(std::exchange(next->second->on_admitted_, nullptr));
    queue.waiting.erase(next);
  }
}

ModelQueues::Ticket::~Ticket() {
  if (IsAdmitted()) {
    --queue_.in_flight;
    queues_.AdmitWaiting(queue_);
  } else {
    queue_.waiting.erase(position_);
  }
}

}  // namespace tensorlease::daemon
