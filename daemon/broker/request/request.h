// One request, from its arrival until it has settled. request.cc sends it upstream, and
// request_reply.cc handles the reply.
//
// Answering and settling are separate. A caller that gives up is answered at once, but the request
// keeps its pins for as long as the upstream or a worker may touch its memory.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "broker/api_limits.h"
#include "broker/lease/regions.h"
#include "broker/request/job.h"
#include "broker/request/model_queue.h"
#include "broker/request/model_stats.h"
#include "broker/sequence/sequences.h"

namespace tensorlease::daemon {

// What all requests share.
struct Requests {
  using Orders = std::multimap<std::pair<uint64_t, std::string>, Request*>;

  BrokerContext& context;
  Regions& regions;
  Sequences& sequences;
  // Models that do not exist share the one with the empty name.
  std::map<std::string, ModelQueue> queues;
  // Those that have yet to be sent, by their job's `order` and model, and then by arrival.
  Orders orders;
  // The oldest comes first.
  std::list<std::shared_ptr<Request>> unsettled;
  ModelStats stats;
  // For the deferred replies that no one waits for.
  std::shared_ptr<ReplyPacer> abandoned = std::make_shared<ReplyPacer>(kMaxReplyBytes);
  uint64_t shed = 0;
};

class Request : public std::enable_shared_from_this<Request> {
 public:
  Request(Requests& requests, const Caller& caller, Job job, std::shared_ptr<Payload> payload);

  // `session` is null for a request that has none, and an error for one that is turned away.
  void Start(const Result<std::shared_ptr<Session>>& session);

  // The payload calls these, in this order. After one has returned false it must do nothing more.

  // Finding the model may take long, so the payload must not touch memory before this.
  bool TakeModel(const Result<std::shared_ptr<const Model>>& model);
  // Waits for the send order, the turn, room for the reply, and the regions. Then calls Send.
  void SendInTurn(Result<Plan> plan);
  void NoteSent();
  // The upstream has answered a part of it, so it is not stuck.
  void NoteProgress() { silent_since_ = context_.scheduler.Now(); }
  // A deferred reply is waiting in the upstream.
  void ReadWhenRoom(Task read);
  // A response has arrived on a stream. Call the result instead of `more` to ask for the next.
  Task TakePart(uint64_t inline_bytes, Task more);
  // An error has its outcome, and `settled` is false if the call broke. REGISTRATION_FAILED means
  // that the upstream did not know a region.
  bool TakeReply(Result<Receipt> reply);
  // The payload has answered the caller.
  void Finish();

  // For whenever a worker has finished with the request's memory. If it failed, the caller has
  // gone or the step before it was refused meanwhile, this ends the request.
  bool MayGoOn(Result<> so_far);

  // Answers with `cause`, unless the request has been answered. `stop_model` also asks the
  // upstream to cancel it, where that is safe; a stream is always stopped.
  void Abandon(Error cause, bool stop_model = false);

  // `settled` may be dropped once `given_up` is true.
  void WhenSettled(Task settled, std::function<bool()> given_up = nullptr);

  const Job& GetJob() const { return job_; }
  const Pins& GetPins() const { return pins_; }
  const Dispatch& GetDispatch() const { return dispatch_; }
  // Null if it has none, or has settled.
  const std::shared_ptr<Session>& GetSession() const { return session_; }
  bool IsAnswered() const { return answered_; }
  TimePoint Started() const { return started_; }
  bool IsStream() const { return plan_.streams; }
  SessionId Owner() const { return session_ != nullptr ? session_->id : kNoSession; }
  // Null until its model has been found.
  const ModelTally* Tally() const { return tally_; }
  // When it started waiting for its model's next response, if it is waiting for one.
  std::optional<TimePoint> SilentSince() const;

 private:
  // States follow in this order. A request returns to kWaiting once, if the upstream lost its
  // region.
  enum class State : uint8_t {
    kHeld,
    kChecking,
    kPreparing,
    // Waiting for its send order, its turn, room for its reply, and its regions.
    kWaiting,
    // Its inputs may have to be copied.
    kLeaving,
    kSent,
    // Its call broke, so the upstream may still be at work on it.
    kFencing,
    kFinishing,
    kSettled,
  };

  Result<> Admit();
  void Proceed();
  // Each returns true, or arranges for Proceed to run again later.
  bool HasTurn();
  bool HasRoomForReply();
  bool HasRegions();
  Result<> FillInDispatch();
  Result<> BeginStep(const Job::Step& step);
  void TakeStagingMemory();
  void DiscardStagingMemory();

  bool MayResend(const Error& error) const;
  void Resend();
  void OnFailure(Error error);
  void KeepRegionsForOtherSteps(const Error& error);
  void FenceRegions(Task fenced);
  void OnFenced();

  Task ProceedLater();
  void LeaveOrder();
  bool MayCancelUpstream() const;
  void CountReply(bool failed);
  // `error` is null for an answer.
  void CountEnding(const Error* error);
  void Settle();

  bool UsesMemory() const {
    return state_ == State::kPreparing || (state_ > State::kWaiting && state_ < State::kSettled);
  }

  Requests& requests_;
  BrokerContext& context_ = requests_.context;
  const Caller caller_;
  Job job_;
  // Null once it has settled.
  std::shared_ptr<Payload> payload_;
  State state_ = State::kHeld;
  bool answered_ = false;
  bool resent_ = false;
  v1::Outcome outcome_ = v1::OUTCOME_NOT_RUN;

  const TimePoint arrived_;
  const TimePoint deadline_;
  TimePoint started_;
  TimePoint sent_;
  // Unset while a response waits for the client.
  std::optional<TimePoint> silent_since_;
  // Set from the upstream's reply until the request is counted.
  std::optional<Duration> upstream_time_;

  std::shared_ptr<const Model> model_;
  ModelTally* tally_ = nullptr;
  ModelQueue* queue_ = nullptr;
  Plan plan_;
  Dispatch dispatch_;

  // What it holds until it settles.
  std::shared_ptr<Session> session_;
  Charges charges_;
  std::vector<Pin> pins_;
  std::unique_ptr<Sequences::Turn> turn_;
  std::unique_ptr<ModelQueue::Ticket> ticket_;
  std::optional<ReplyPacer::Slot> reply_slot_;
  Task read_reply_;
  Timer queue_timer_;
  std::optional<OpenRequests::ByNumber::iterator> place_in_session_;
  std::optional<Requests::Orders::iterator> place_in_order_;
  std::optional<std::list<std::shared_ptr<Request>>::iterator> place_in_unsettled_;

  std::vector<std::pair<Task, std::function<bool()>>> awaiting_settled_;
};

}  // namespace tensorlease::daemon
