// Tracks sequences of requests to stateful models.
//
// In the upstream, ids are global to a model, and a start on a live id takes that sequence over. So
// here each sequence has an owner, and holds its id from its start until its end has returned. Its
// steps are queued, and reach the upstream in order.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "broker/context.h"
#include "broker/request/job.h"
#include "broker/sequence/held_ids.h"
#include "broker/sequence/sequence_key.h"

namespace tensorlease::daemon {

class Sequences {
 public:
  // A step's place in its sequence's line. Destroying it gives that up.
  class Turn;

  explicit Sequences(BrokerContext& context) : context_(context) {}

  // Goes on with a sequence of the last daemon.
  void Adopt(const saved::Sequence& saved);
  // Saves what the next daemon needs for steps that were sent to this one and refused.
  void SaveLastSteps();

  std::unique_ptr<Turn> Join(SessionId caller, uint32_t uid, const std::string& model,
                             const Job::Step& step);

  // Returns an id that no sequence is using.
  SequenceId PickId(bool as_text);

  // Ends a sequence for its owner, after the steps that are in its line.
  void End(const SequenceKey& key, Done<> done);
  void EndAll(SessionId session, const std::set<SequenceKey>& except = {});
  // Those that follow Triton's own rules. See Job::Step.
  std::set<SequenceKey> LenientOf(SessionId session) const;
  void SendNoMoreEnds() { sends_ends_ = false; }
  bool HasSentEnds() const { return sent_ends_ > 0; }

  size_t Count(SessionId session) const { return KeysOf(session).size(); }
  // Shared sequences that are merely open do not count.
  bool Idle() const { return turns_ == 0; }

 private:
  // The state after the steps that have been answered.
  enum class State : uint8_t { kClosed, kOpen, kLost };

  struct Sequence;
  using Entry = std::pair<const SequenceKey, Sequence>;

  struct Sequence {
    State state = State::kClosed;
    std::optional<SequenceId> id;
    HeldIds::Models held_on;
    // The queue has two parts: the steps that have begun and await an answer, and those that wait.
    std::list<Turn*> begun;
    std::list<Turn*> waiting;
    size_t abandoned = 0;
    bool has_overlapped = false;
    // The serial of the turn that set `state`. A stream may end after a later step has ended.
    uint64_t state_serial = 0;
    // As in the Plan of the last step.
    v1::InferRequest ending;
    bool streams = false;
    bool lenient = false;
    Duration idle_limit{0};
    Timer expiry;
    // By session: the number of its last step that ran, or is under way.
    std::map<SessionId, uint64_t> last_steps;
    Receipt last_reply;
    // Null if it is shared, or its session was gone when it was adopted.
    std::shared_ptr<Session> owner;
    // The quota charges, which last as long as the sequence holds an id.
    Charges charges;
    std::optional<std::list<Entry*>::iterator> place_among_lost;
  };

  std::vector<SequenceKey> KeysOf(SessionId session) const;
  Entry* FindOfAnotherWorker(const SequenceKey& key, bool starts);
  Result<> Open(Entry& entry, const Model& model);
  Result<> ClaimId(Entry& entry, const Model& model);
  Bill BillFor(Entry& entry);
  void AwaitEnd(std::unique_ptr<Turn> turn, Done<> done);
  void SendEnd(std::unique_ptr<Turn> turn, Done<> done);
  void Review(Entry& entry);
  void ExpireLater(Entry& entry);
  void LeaveLost(Sequence& sequence);
  void ReleaseId(Entry& entry);
  void Save(const Entry& entry, bool with_last_steps = false);

  static constexpr uint64_t kMostBytesOfEnds = uint64_t{32} << 20;

  BrokerContext& context_;
  // Paces the end requests, since a dead client may leave many sequences with large tensors.
  std::shared_ptr<ReplyPacer> ends_ = std::make_shared<ReplyPacer>(kMostBytesOfEnds);
  std::map<SequenceKey, Sequence> sequences_;
  // Those that remain only to be reported as lost, oldest first.
  std::list<Entry*> lost_;
  HeldIds held_ids_;
  uint64_t last_picked_ = context_.seed;
  uint64_t last_serial_ = 0;
  uint64_t turns_ = 0;
  uint64_t sent_ends_ = 0;
  bool sends_ends_ = true;
  // Ends left to the next daemon. They keep their turns, so that their sequences stay saved.
  std::vector<std::pair<std::unique_ptr<Turn>, Done<>>> unsent_ends_;
};

class Sequences::Turn {
 public:
  // `caller` sends the step. That is the sequence's owner, unless it is shared.
  Turn(Sequences& sequences, Entry& entry, SessionId caller);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // A step need not wait for the answers to those before it if it follows them on their channel.
  bool MayGo(const Plan& plan) const;
  void WhenChanged(Task changed) { on_changed_ = std::move(changed); }
  // Whether the steps before this one leave the sequence open.
  bool IsOpen() const;

  // Decides whether the step is allowed, and fills in its id, its version and its channel.
  Result<> Begin(const Job& job, const Model& model, const Plan& plan, Dispatch& dispatch);
  void NoteSent();
  void NoteAbandoned();
  // Only the last step that has begun can be sent again.
  bool IsLastBegun() const { return entry_.second.begun.back() == this; }
  void NoteUnsent() { is_sent_ = false; }

  // Records the result of a step that has begun. If an earlier step did not run after all, this
  // step's reply is wrong, so it is replaced with an error.
  void Record(const Job& job, const Model& model, const Plan& plan, const Dispatch& dispatch,
              Result<Receipt>& reply);

 private:
  friend class Sequences;
  uint64_t ChannelFor(const Plan& plan) const;
  Result<> CheckContinues(const Job& job, Dispatch& dispatch) const;
  void MoveToBegun(uint64_t channel, bool ends);
  void FailNext();
  void Remember(const Job& job, const Model& model, const Plan& plan, const std::string& version);

  Sequences& sequences_;
  Entry& entry_;
  const SessionId caller_;
  const uint64_t serial_;
  std::list<Turn*>::iterator place_;
  Task on_changed_;
  uint64_t channel_ = 0;
  // What `last_steps` had for the caller before this step.
  uint64_t step_before_ = 0;
  bool has_begun_ = false;
  bool is_sent_ = false;
  bool ends_ = false;
  bool is_abandoned_ = false;
  // Until it has run, dropping this step fails its caller's next one.
  bool fails_next_ = true;
  bool follows_missed_step_ = false;
  std::optional<ReplyPacer::Slot> end_slot_;
};

}  // namespace tensorlease::daemon
