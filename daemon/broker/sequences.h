// Sequences of requests to stateful models.
//
// The upstream's ids are global to a model and belong to no one, and a start on a live id takes it
// over. So here each sequence has an owner, and holds its id from its start until its end has
// returned. Its steps stand in a line and go upstream one at a time; whether a step is allowed is
// decided when its turn comes, from what became of those before it.
#pragma once

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/scheduler.h"
#include "broker/held_ids.h"
#include "broker/ids.h"
#include "broker/journal.h"
#include "broker/quotas.h"
#include "broker/reply_pacer.h"
#include "broker/session.h"
#include "broker/upstream.h"
#include "config/config.h"

namespace tensorlease::daemon {

// A sequence as its owner names it.
struct SequenceKey {
  SequenceKey(SessionId owner, uint32_t owner_uid, std::string model_name,
              const v1::Sequence& sequence);
  auto operator<=>(const SequenceKey&) const = default;

  bool IsShared() const { return session == kNoSession; }

  SessionId session;
  uint32_t uid;
  std::string model;
  // Whether `name` is a handle, so that the id is the daemon's to pick.
  bool anonymous;
  SequenceId name;
};

class Sequences {
 public:
  // A step's place in its sequence's line. Destroying it lets the next step go.
  class Turn;

  struct Parts {
    Scheduler& scheduler;
    Upstream& upstream;
    Journal& journal;
    const Config& config;
    const SessionIndex& sessions;
    Quotas& quotas;
    // Keeps the ids that are picked apart from those of other daemons.
    uint64_t seed = 0;
  };

  explicit Sequences(const Parts& parts);

  // Goes on with a sequence of the last daemon.
  void Adopt(const saved::Sequence& saved);
  // Saves what the next daemon needs for steps that were sent to this one and refused.
  void SaveLastSteps();

  // `caller` sends the step. That is the sequence's owner, unless it is shared.
  std::unique_ptr<Turn> Join(const SequenceKey& key, SessionId caller);

  // Ends a sequence for its owner, after the steps that are in its line.
  void End(const SequenceKey& key, Done<> done);
  void EndAll(SessionId session);
  void SendNoMoreEnds() { sends_ends_ = false; }
  bool HasSentEnds() const { return sent_ends_ > 0; }

  size_t Count(SessionId session) const { return KeysOf(session).size(); }
  // Shared sequences that are merely open do not count.
  bool Idle() const { return turns_ == 0; }

 private:
  enum class State : uint8_t { kClosed, kOpen, kLost };

  struct Sequence;
  using Entry = std::pair<const SequenceKey, Sequence>;

  struct Sequence {
    State state = State::kClosed;
    std::optional<SequenceId> id;
    std::string held_on;
    std::list<Turn*> line;
    // What it takes to end the sequence: the last step that was sent, without its data.
    v1::InferRequest outline;
    bool decoupled = false;
    bool relayed = false;
    Duration idle_limit{0};
    Timer expiry;
    // By session: the number of its last step that ran.
    std::map<SessionId, uint64_t> last_steps;
    // What the outputs of the last step took.
    uint64_t output_bytes = 0;
    // Null if it is shared, or its session was gone when it was adopted.
    std::shared_ptr<Session> owner;
    // Paid for as long as it has an id.
    Charges charges;
    std::optional<std::list<Entry*>::iterator> place_among_lost;
  };

  std::vector<SequenceKey> KeysOf(SessionId session) const;
  Result<> ClaimId(Entry& entry, const Model& model);
  Bill BillFor(Entry& entry);
  void BeginEnd(std::unique_ptr<Turn> turn, Done<> done);
  void SendEnd(std::unique_ptr<Turn> turn, Done<> done);
  void PassTurn(Entry& entry);
  void ExpireLater(Entry& entry);
  void LeaveLost(Sequence& sequence);
  void ReleaseId(Entry& entry);
  static void Remember(Sequence& sequence, const v1::InferRequest& step, const Model& model);
  void Save(const Entry& entry, bool lost, bool with_last_steps = false);

  Scheduler& scheduler_;
  Upstream& upstream_;
  Journal& journal_;
  const Config& config_;
  const SessionIndex& sessions_;
  Quotas& quotas_;
  // A client that dies may leave many sequences, each with large inputs and outputs.
  std::shared_ptr<ReplyPacer> ends_;
  std::map<SequenceKey, Sequence> sequences_;
  // Those that remain only to be reported as lost, oldest first.
  std::list<Entry*> lost_;
  HeldIds held_ids_;
  uint64_t last_picked_;
  uint64_t turns_ = 0;
  uint64_t sent_ends_ = 0;
  bool sends_ends_ = true;
  // They keep their turns, so that their sequences stay in the saved state.
  std::vector<std::pair<std::unique_ptr<Turn>, Done<>>> unsent_ends_;
};

class Sequences::Turn {
 public:
  Turn(Sequences& sequences, Entry& entry, SessionId caller);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // Runs `ready` once the steps before this one are over.
  void Await(Task ready);

  // Decides whether the step may go, and under which id, and keeps it to the sequence's version.
  // If it is `relayed`, the upstream's own rules hold: a start on an open sequence begins it anew,
  // and no one need end it.
  Result<SequenceId> Begin(v1::InferRequest& step, const Model& model, bool relayed);

  // Records what became of a step that was sent.
  void Record(const v1::InferRequest& step, const Model& model,
              const Result<v1::InferResponse>& reply);

 private:
  friend class Sequences;
  Result<> CheckPreviousStepRan(const v1::InferRequest& step) const;

  Sequences& sequences_;
  Entry& entry_;
  SessionId caller_;
  std::list<Turn*>::iterator place_;
  Task on_ready_;
  // Until it has run, dropping this step fails its caller's next one.
  bool fails_next_ = true;
  bool follows_missed_step_ = false;
  std::optional<ReplyPacer::Slot> end_slot_;
};

}  // namespace tensorlease::daemon
