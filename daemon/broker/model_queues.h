// Requests beyond what a model can work on wait here, where they can still expire unsent: once in
// the upstream, a request runs whether or not anyone waits for it. Sessions take turns, so that a
// burst from one does not starve another.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "base/scheduler.h"
#include "broker/ids.h"
#include "broker/model.h"
#include "config/config.h"

namespace tensorlease::daemon {

class ModelQueues {
 public:
  // A place in a queue, and later among the requests in flight. Destroying it gives that up.
  class Ticket;

  ModelQueues(Scheduler& scheduler, const Config& config)
      : scheduler_(scheduler), config_(config) {}

  // Unless the ticket is admitted at once, `admitted` runs when it is. Fails with OVERLOADED.
  Result<std::unique_ptr<Ticket>> Join(const Model& model, SessionId session, Task admitted);

 private:
  // By session, and then in order of arrival.
  using Position = std::pair<SessionId, uint64_t>;

  struct Queue {
    uint32_t limit = 0;
    uint32_t in_flight = 0;
    std::map<Position, Ticket*> waiting;
    SessionId served_last{};
  };

  void AdmitWaiting(Queue& queue);

  Scheduler& scheduler_;
  const Config& config_;
  std::map<std::string, Queue> queues_;
  uint64_t last_arrival_ = 0;
};

class ModelQueues::Ticket {
 public:
  Ticket(ModelQueues& queues, Queue& queue, Position position)
      : queues_(queues), queue_(queue), position_(std::move(position)) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket();

  bool IsAdmitted() const { return !on_admitted_; }

 private:
  friend class ModelQueues;
  ModelQueues& queues_;
  Queue& queue_;
  Position position_;
  Task on_admitted_;
};

}  // namespace tensorlease::daemon
