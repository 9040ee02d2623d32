// Queues one model's requests beyond its cap. There is no cap unless the operator sets one, or a
// caller asks for a queue timeout. A queued request can expire unsent, whereas one in the upstream
// runs even if its caller has gone.
//
// Within a priority, sessions take turns, so that a burst from one does not starve another. A
// request with too little time left is skipped. Under overload that is always true of the oldest,
// so sending in order of arrival would make every request time out.
//
// Even without a cap, a retry loop must not pile up work. Once several of a session's requests are
// late, that is, running without a caller, its new ones wait here. One is sent now and then, in
// case the late ones are stuck in a model that has since been reloaded.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/scheduler.h"
#include "broker/ids.h"
#include "broker/model.h"

namespace tensorlease::daemon {

class ModelQueue {
 public:
  // A place in the queue, and later among the requests in flight. Destroying it gives that up.
  class Ticket;

  struct Claim {
    SessionId session = kNoSession;
    // As in the request: 1 is the highest, and 0 the model's default.
    uint64_t priority = 0;
    TimePoint deadline = TimePoint::max();
    // It has a queue timeout.
    bool may_expire = false;
    // Runs when a request that had to wait should look again.
    Task wake = [] {};
  };

  explicit ModelQueue(Scheduler& scheduler) : scheduler_(scheduler) {}

  // Fails with OVERLOADED. Returns null while the session has too many late requests.
  Result<std::unique_ptr<Ticket>> Join(const Model& model, const ModelConfig& settings,
                                       Claim claim);
  // The model has answered in time, so the session's late requests no longer count.
  void Forgive(SessionId session);

 private:
  using Line = std::multimap<SessionId, Ticket*>;

  struct Backoff {
    std::set<Ticket*> late;
    Duration pause{0};
    // While it is set, none of the session's requests goes.
    Timer pause_timer;
    std::vector<Task> waiting;
  };

  void Pause(Backoff& backoff);
  void Resume(Backoff& backoff);
  void AdmitWaiting();
  void AdmitNext();
  void Admit(Ticket& ticket);

  Scheduler& scheduler_;
  uint32_t limit_ = 0;
  // Whether the operator set the limit, in which case it applies to every request.
  bool is_strict_ = false;
  uint32_t in_flight_ = 0;
  Line waiting_;
  SessionId served_last_{};
  // The moving average of the time from admission to reply.
  Duration latency_{0};
  std::map<SessionId, Backoff> backoffs_;
};

class ModelQueue::Ticket : Immovable {
 public:
  Ticket(ModelQueue& queue, Claim claim) : queue_(queue), claim_(std::move(claim)) {}
  ~Ticket();

  bool IsAdmitted() const { return state_ != State::kWaiting; }
  // The request is late from now on. It may hang forever, so it stops counting towards the cap,
  // unless the operator set that.
  void NoteAbandoned();
  // The model has finished with the request. If that is late, it stays so while this object lives.
  void NoteDone(bool has_reply);

 private:
  friend class ModelQueue;
  enum class State : uint8_t { kWaiting, kInFlight, kLate, kDone };

  void StopCounting();

  ModelQueue& queue_;
  Claim claim_;
  State state_ = State::kWaiting;
  Line::iterator place_;
  TimePoint admitted_;
  bool counts_ = false;
  // It went ahead of requests that were waiting.
  bool overtook_ = false;
};

}  // namespace tensorlease::daemon
