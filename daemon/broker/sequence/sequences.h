// Tracks sequences of requests to stateful models.
//
// In the upstream, ids are global to a model, and a start on a live id takes that sequence over. So
// here each sequence has an owner, and holds its id from its start until its end has returned. Its
// steps are queued, and reach the upstream in order.
#pragma once

#include <compare>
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

namespace tensorlease::daemon {

// The caller's id or handle.
SequenceId NameOf(const v1::Sequence& sequence);

// A sequence as its owner names it.
struct SequenceKey {
  SequenceKey(SessionId owner, uint32_t owner_uid, std::string model_name,
              const v1::Sequence& sequence)
      : session(sequence.shared() ? kNoSession : owner),
        uid(owner_uid),
        model(std::move(model_name)),
        anonymous(sequence.has_handle()),
        name(NameOf(sequence)) {}
  auto operator<=>(const SequenceKey&) const = default;

  bool IsShared() const { return session == kNoSession; }
  std::string Describe() const;

  SessionId session;
  uint32_t uid;
  std::string model;
  // Whether `name` is a handle, so that the id is the daemon's to pick.
  bool anonymous;
  SequenceId name;
};

class Sequences {
 public:
  // A step's place in its sequence's line. Destroying it gives that up.
  class Turn;

  explicit Sequences(BrokerContext& context) : context_(context) {}

  // Goes on with a sequence of the last daemon.
  void Adopt(const saved::Sequence& saved);
  // Saves what the next daemon needs for steps that were sent to this one and refused.
  void SaveLastSteps();

  std::unique_ptr<Turn> Join(SessionId caller, uint32_t uid, const Job& job);
  // Returns an id that no sequence is using.
  SequenceId PickId(bool as_text);

  // Ends a sequence for its owner, after the steps that are in its line.
  void End(const SequenceKey& key, Done<> done);
  // With `keep`, it spares those, and the lenient ones, which a client does not list.
  void EndAll(SessionId session, const std::set<SequenceKey>* keep = nullptr);
  void SendNoMoreEnds() { sends_ends_ = false; }
  bool HasSentEnds() const { return sent_ends_ > 0; }

  size_t Count(SessionId session) const { return OwnedBy(session).size(); }
  // Shared sequences that are merely open do not count.
  bool Idle() const { return turns_ == 0; }

 private:
  // The state after the steps that have been answered.
  enum class State : uint8_t { kClosed, kOpen, kLost };

  struct Sequence {
    bool IsLenient() const { return saved.relayed(); }

    SequenceKey key;
    State state = State::kClosed;
    std::optional<SequenceId> id;
    // All of it but the owner, the id, `lost` and `last_steps`, which are added when it is saved.
    saved::Sequence saved;
    // The queue has two parts: the steps that have begun and await an answer, and those that wait.
    std::list<Turn*> begun;
    std::list<Turn*> waiting;
    size_t abandoned = 0;
    bool has_overlapped = false;
    // The serial of the turn that set `state`. A stream may end after a later step has ended.
    uint64_t state_serial = 0;
    Timer expiry;
    // By session: the number of its last step that ran, or is under way.
    std::map<uint64_t, uint64_t> last_steps;
    Receipt last_reply;
    // Null if it is shared, or its session was gone when it was adopted.
    std::shared_ptr<Session> owner;
    // The quota charges, which last as long as the sequence holds an id.
    Charges charges;
    // Its key in `lost_`.
    uint64_t lost_serial = 0;
  };

  // Stands for the step that an owner did not send.
  struct OwnEnd;

  Sequence& Find(const SequenceKey& key);
  std::vector<const Sequence*> OwnedBy(SessionId session) const;
  Sequence* FindOfAnotherWorker(const SequenceKey& key, bool starts);
  Result<> Open(Sequence& sequence, const Model& model);
  bool Claim(Sequence& sequence, const SequenceId& id);
  bool IsHeld(const SequenceId& id) const;
  Bill BillFor(Sequence& sequence);
  void AwaitEnd(const std::shared_ptr<OwnEnd>& end);
  void SendEnd(const std::shared_ptr<OwnEnd>& end);
  void Review(Sequence& sequence);
  void ExpireLater(Sequence& sequence);
  void ReleaseId(Sequence& sequence);
  void Save(const Sequence& sequence, bool with_last_steps = false);

  static constexpr uint64_t kMostBytesOfEnds = uint64_t{32} << 20;

  BrokerContext& context_;
  // Paces the end requests, since a dead client may leave many sequences with large tensors.
  std::shared_ptr<ReplyPacer> ends_ = std::make_shared<ReplyPacer>(kMostBytesOfEnds);
  std::map<SequenceKey, Sequence> sequences_;
  // Those that remain only to be reported as lost, oldest first.
  std::map<uint64_t, Sequence*> lost_;
  // Each id in use, with each model that it is held on.
  std::set<std::pair<SequenceId, std::string>> held_ids_;
  uint64_t last_picked_ = context_.seed;
  uint64_t last_serial_ = 0;
  uint64_t turns_ = 0;
  uint64_t sent_ends_ = 0;
  bool sends_ends_ = true;
  // Ends left to the next daemon. They keep their turns, so that their sequences stay saved.
  std::vector<std::shared_ptr<OwnEnd>> unsent_ends_;
};

class Sequences::Turn : Immovable {
 public:
  // `caller` sends the step. That is the sequence's owner, unless it is shared.
  Turn(Sequences& sequences, Sequence& sequence, SessionId caller);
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
  bool IsLastBegun() const { return sequence_.begun.back() == this; }
  void NoteUnsent() { is_sent_ = false; }
  // The step before it may be refused while a worker is copying this one's inputs.
  bool MustNotBeSent() const { return has_begun_ && !is_sent_ && follows_missed_step_; }
  Error NotSent() const;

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
  void Remember(const Model& model, const Plan& plan, const std::string& version);

  Sequences& sequences_;
  Sequence& sequence_;
  const SessionId caller_;
  const uint64_t serial_ = ++sequences_.last_serial_;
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
};

}  // namespace tensorlease::daemon
