// Queues requests beyond a model's cap. There is no cap unless the operator sets one, or a caller
// asks for a queue timeout. A queued request can expire unsent, whereas one in the upstream runs
// even if its caller has gone.
//
// Within a priority, sessions take turns, so that a burst from one does not starve another. A
// request with too little time left is skipped. Under overload that is always true of the oldest,
// so sending in order of arrival would make every request time out.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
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

  struct Claim {
    SessionId session = kNoSession;
    // As in the request: 1 is the highest, and 0 the model's default.
    uint64_t priority = 0;
    TimePoint deadline = TimePoint::max();
    // It has a queue timeout.
    bool may_expire = false;
  };

  ModelQueues(Scheduler& scheduler, const Config& config)
      : scheduler_(scheduler), config_(config) {}

  // Fails with OVERLOADED.
  Result<std::unique_ptr<Ticket>> Join(const Model& model, const Claim& claim);

 private:
  // By session, and then in order of arrival.
  using Position = std::pair<SessionId, uint64_t>;
  using Line = std::map<Position, Ticket*>;

  struct Queue {
    uint32_t limit = 0;
    // Whether the operator set the limit, in which case it applies to every request.
    bool is_strict = false;
    uint32_t in_flight = 0;
    Line waiting;
    SessionId served_last{};
    // The moving average of the time from admission to reply.
    Duration latency{0};
  };

  void AdmitWaiting(Queue& queue);
  void AdmitNext(Queue& queue);
  Line::iterator ChooseNext(Queue& queue) const;
  void Admit(Queue& queue, Ticket& ticket) const;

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

  bool IsAdmitted() const { return admitted_at_.has_value(); }
  void WhenAdmitted(Task admitted) { on_admitted_ = std::move(admitted); }
  // Updates the model's average latency.
  void NoteReply();
  // Stops counting an abandoned request, which may hang forever, unless the operator set the limit.
  void NoteAbandoned();

 private:
  friend class ModelQueues;
  ModelQueues& queues_;
  Queue& queue_;
  Position position_;
  uint64_t priority_ = 1;
  TimePoint deadline_;
  std::optional<TimePoint> admitted_at_;
  bool counts_ = false;
  // It went ahead of requests that were waiting.
  bool overtook_ = false;
  Task on_admitted_;
};

}  // namespace tensorlease::daemon
