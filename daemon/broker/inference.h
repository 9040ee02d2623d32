// One request, from its arrival until it has settled:
//
//   admit -> check against the model -> read what must be read -> wait for its turn
//         -> wait for its regions -> copy what cannot be shared -> send -> collect the outputs
//         -> answer and settle
//
// Answering and settling are separate. A caller that gives up is answered at once, but the request
// keeps its pins for as long as the upstream, or a worker, may touch its memory.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "broker/account.h"
#include "broker/copying.h"
#include "broker/inspection.h"
#include "broker/lessor.h"
#include "broker/model_queues.h"
#include "broker/model_stats.h"
#include "broker/region.h"
#include "broker/reply_pacer.h"
#include "broker/sequences.h"

namespace tensorlease::daemon {

// What all requests share.
struct InferenceContext {
  Scheduler& scheduler;
  Upstream& upstream;
  Quotas& quotas;
  Regions& regions;
  Lessor& lessor;
  ModelQueues& queues;
  Sequences& sequences;
  // The oldest comes first.
  std::list<Inference*> unsettled;
  // The bytes of the copies that are under way.
  Account copying;
  ModelStats stats;
  uint64_t shed = 0;
  uint64_t copied_bytes = 0;
};

// Where a request's answer goes.
struct Answer {
  // Set for a stream, which gets its responses here, and then an empty one through `done`.
  ResponseSink part;
  Done<v1::InferResponse> done;
  // That of the caller's connection, if it has one.
  std::shared_ptr<ReplyPacer> pacer;
};

// Set for a request that is relayed.
struct Relaying {
  std::shared_ptr<Relay> relay;
  // The one before it on the caller's stream, to the same model.
  std::weak_ptr<Inference> after;
};

class Inference : public std::enable_shared_from_this<Inference> {
 public:
  Inference(InferenceContext& context, const Caller& caller, v1::InferRequest&& request,
            Answer answer, Relaying relaying);

  // `session` is null for a request that has none, and an error for one that is turned away.
  void Start(const Result<std::shared_ptr<Session>>& session);

  const v1::InferRequest& Request() const { return request_; }
  TimePoint Started() const { return started_; }
  bool GoesAsStream() const { return streaming_ && model_ != nullptr && model_->info.decoupled(); }

  // Answers with `cause`, unless the request has been answered. `stop_model` also asks the
  // upstream to cancel it, where that is safe; a stream is always stopped.
  void Abandon(Error cause, bool stop_model = false);

  // `settled` may be dropped once `given_up` is true.
  void WhenSettled(Task settled, std::function<bool()> given_up = nullptr);

 private:
  using Stage = void (Inference::*)();

  // The stages, in order.
  Result<> Admit();
  void FindModel();
  void FindModelToRelayTo();
  void PrepareToRelay();
  void AwaitPredecessor();
  void ReadInputs();
  void AwaitTurn();
  void ExpireInQueue();
  void BeginStep();
  void AwaitRegions();
  bool HasRoomForReply();
  Result<> NameRegions();
  void CopyIn();
  void Send();
  void OnPart(v1::InferResponse response, Task more);
  void PassOn(v1::InferResponse response, Task more);
  void OnReply(Result<v1::InferResponse>&& reply);
  void OnFailure(Error error);
  void CheckAfresh(Done<> done);
  void CopyOut();
  void Bind();
  void MeasureOutputs();
  void Spill();
  void Complete();

  // Goes on with `next`, unless something has failed or the caller has gone meanwhile.
  void Continue(const Result<>& so_far, Stage next);
  Task Resume(Stage stage);
  // Looks, on a worker, into those of the tensors in slices that are wanted.
  void Inspect(Tensors& tensors, const TensorFilter& wanted, Stage next);
  // Runs `work` on a worker, which has the request meanwhile.
  void Offload(Scheduler& workers, Function<Result<>()> work, Stage next);
  bool MayCancelUpstream() const;
  void KeepRegionsForOtherSteps(const Error& error);
  void FenceRegions(Task fenced);
  void OnFenced();
  void ForgetCopies();
  void Count(bool failed);
  void Settle();

  bool IsAnswered() const { return answer_.done == nullptr; }
  bool HasSettled() const { return settled_; }
  SessionId Owner() const { return session_ != nullptr ? session_->id : kNoSession; }

  InferenceContext& context_;
  std::shared_ptr<Session> session_;
  uint32_t uid_;
  v1::InferRequest request_;
  v1::InferResponse response_;
  Answer answer_;
  std::shared_ptr<Relay> relay_;
  std::weak_ptr<Inference> after_;
  bool conforms_ = true;
  const bool streaming_;
  const TimePoint arrived_;
  const TimePoint deadline_;
  TimePoint started_;
  std::optional<std::list<Inference*>::iterator> listed_;
  Charges charges_;

  std::vector<Pin> pins_;
  std::shared_ptr<const Model> model_;
  std::unique_ptr<ModelQueues::Ticket> ticket_;
  Timer queue_timer_;
  std::optional<ReplyPacer::Slot> reply_slot_;
  std::unique_ptr<Sequences::Turn> turn_;
  std::optional<SequenceId> sequence_id_;
  // The names under which the regions were sent.
  std::map<LeaseId, std::string> region_names_;
  std::optional<Copying> copying_;
  Task cancel_upstream_;
  TimePoint sent_;
  // Set from the upstream's reply until the request is counted.
  std::optional<Duration> upstream_time_;

  v1::Outcome outcome_ = v1::OUTCOME_NOT_RUN;
  // The upstream or a worker has the request, so it cannot settle yet.
  bool in_use_ = false;
  bool resent_ = false;
  bool settled_ = false;
  std::vector<std::pair<Task, std::function<bool()>>> awaiting_settled_;
};

}  // namespace tensorlease::daemon
