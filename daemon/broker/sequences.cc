#include "broker/sequences.h"

#include "base/log.h"
#include "base/text.h"
#include "broker/api_limits.h"
#include "broker/sequence_end.h"

namespace tensorlease::daemon {
namespace {

constexpr uint64_t kMostBytesOfEnds = uint64_t{32} << 20;
constexpr size_t kMostLost = 16384;

std::string Describe(const SequenceKey& key) {
  if (key.anonymous) {
    return fmt::format("the sequence on model {}", Quoted(key.model));
  }
  const auto* text = std::get_if<std::string>(&key.name);
  return fmt::format("sequence {} on model {}",
                     text != nullptr ? Quoted(*text) : std::to_string(std::get<uint64_t>(key.name)),
                     Quoted(key.model));
}

void SetId(const SequenceId& id, auto& message) {
  if (const auto* text = std::get_if<std::string>(&id)) {
    message.set_text_id(*text);
  } else {
    message.set_id(std::get<uint64_t>(id));
  }
}

saved::Sequence::Owner OwnerOf(const SequenceKey& key) {
  saved::Sequence::Owner owner;
  owner.set_session_id(Number(key.session));
  owner.set_uid(key.uid);
  owner.set_model(key.model);
  if (key.anonymous) {
    owner.mutable_name()->set_handle(std::get<uint64_t>(key.name));
  } else {
    SetId(key.name, *owner.mutable_name());
  }
  return owner;
}

std::string JournalKey(const saved::Sequence::Owner& owner) {
  return "sequence " + owner.SerializeAsString();
}

}  // namespace

SequenceKey::SequenceKey(SessionId owner, uint32_t owner_uid, std::string model_name,
                         const v1::Sequence& sequence)
    : session(sequence.shared() ? kNoSession : owner),
      uid(owner_uid),
      model(std::move(model_name)),
      anonymous(sequence.has_handle()),
      name(anonymous ? sequence.handle() : sequence.id()) {
  if (sequence.has_text_id()) {
    name = sequence.text_id();
  }
}

Sequences::Sequences(const Parts& parts)
    : scheduler_(parts.scheduler),
      upstream_(parts.upstream),
      journal_(parts.journal),
      config_(parts.config),
      sessions_(parts.sessions),
      quotas_(parts.quotas),
      ends_(std::make_shared<ReplyPacer>(kMostBytesOfEnds)),
      last_picked_(parts.seed) {}

Sequences::Turn::Turn(Sequences& sequences, Entry& entry, SessionId caller)
    : sequences_(sequences),
      entry_(entry),
      caller_(caller),
      place_(entry.second.line.insert(entry.second.line.end(), this)) {
  entry.second.expiry.reset();
  sequences_.LeaveLost(entry.second);
  ++sequences_.turns_;
}

Sequences::Turn::~Turn() {
  std::list<Turn*>& line = entry_.second.line;
  const bool was_first = place_ == line.begin();
  const auto rest = line.erase(place_);
  if (fails_next_) {
    if (const auto next = std::ranges::find(rest, line.end(), caller_, &Turn::caller_);
        next != line.end()) {
      (*next)->follows_missed_step_ = true;
    }
  }
  --sequences_.turns_;
  if (was_first) {
    sequences_.PassTurn(entry_);
  }
}

void Sequences::Turn::Await(Task ready) {
  if (place_ == entry_.second.line.begin()) {
    sequences_.scheduler_.Soon(std::move(ready));
  } else {
    on_ready_ = std::move(ready);
  }
}

Result<SequenceId> Sequences::Turn::Begin(v1::InferRequest& step, const Model& model,
                                          bool relayed) {
  auto& [key, sequence] = entry_;
  if (step.sequence_start()) {
    if (sequence.state == State::kOpen && !key.IsShared() && !relayed) {
      return Fail(v1::REASON_SEQUENCE_IN_USE, "{} is open already: end it before starting again",
                  Describe(key));
    }
    if (sequence.charges.empty()) {
      Result<Charges> charges = PayIfItFits(sequences_.BillFor(entry_));
      RETURN_IF_ERROR(charges);
      sequence.charges = std::move(*charges);
    }
    RETURN_IF_ERROR(sequences_.ClaimId(entry_, model));
    sequence.relayed = relayed;
    // Were the daemon to die now, the next one would have to end it.
    if (sequence.state != State::kOpen) {
      Remember(sequence, step, model);
    }
    sequences_.Save(entry_, /*lost=*/false);
  } else if (sequence.state == State::kLost) {
    return Fail(v1::REASON_SEQUENCE_LOST, "{} is lost: start a new one", Describe(key));
  } else if (Result<> follows = CheckPreviousStepRan(step);
             !follows && (sequence.state == State::kOpen || !relayed)) {
    return Forward(follows);
  } else if (sequence.state == State::kClosed) {
    return Fail(v1::REASON_SEQUENCE_NOT_STARTED, "{} is not open: its first step must be a start",
                Describe(key));
  } else if (step.version().empty()) {
    // Each version has slots of its own, and the latest may change in mid-sequence.
    step.set_version(sequence.outline.version());
  } else if (!sequence.outline.version().empty() && step.version() != sequence.outline.version()) {
    return Fail(v1::REASON_INVALID_REQUEST, "{} runs on version {}, not {}", Describe(key),
                sequence.outline.version(), step.version());
  }
  return sequence.id.value();
}

Result<> Sequences::Turn::CheckPreviousStepRan(const v1::InferRequest& step) const {
  const auto& last_steps = entry_.second.last_steps;
  const auto last = last_steps.find(caller_);
  const uint64_t last_run = last != last_steps.end() ? last->second : 0;
  if (follows_missed_step_ || (step.previous_step() != 0 && step.previous_step() != last_run)) {
    return Fail(v1::REASON_SEQUENCE_STEP_MISSED,
                "an earlier step of {} did not run, so this one was not sent. Its error says why",
                Describe(entry_.first));
  }
  return {};
}

void Sequences::Turn::Record(const v1::InferRequest& step, const Model& model,
                             const Result<v1::InferResponse>& reply) {
  Sequence& sequence = entry_.second;
  const Error* error = reply ? nullptr : &reply.error();
  // In the upstream's own API, the steps after one that the upstream refused go on.
  fails_next_ = error != nullptr && error->outcome() == v1::OUTCOME_NOT_RUN &&
                (!sequence.relayed || error->reason() == v1::REASON_UPSTREAM_UNAVAILABLE);
  const bool forgotten = error != nullptr && error->reason() == v1::REASON_SEQUENCE_LOST;
  if (error != nullptr && error->outcome() == v1::OUTCOME_NOT_RUN && !forgotten) {
    sequences_.Save(entry_, sequence.state == State::kLost);
    return;
  }

  if (step.number() != 0) {
    constexpr size_t kMostCallers = 1024;
    sequence.last_steps[caller_] = step.number();
    if (sequence.last_steps.size() > kMostCallers) {
      sequence.last_steps.erase(sequence.last_steps.begin());
    }
  }
  if (reply) {
    sequence.output_bytes = BytesOfZeros(reply->outputs());
  }
  // After a broken call no one knows which steps the model's state includes.
  if (forgotten || (error != nullptr && !error->settled())) {
    sequence.state = State::kLost;
  } else {
    sequence.state = step.sequence_end() ? State::kClosed : State::kOpen;
  }
  Remember(sequence, step, model);
  sequences_.Save(entry_, sequence.state == State::kLost);
}

void Sequences::Remember(Sequence& sequence, const v1::InferRequest& step, const Model& model) {
  sequence.outline = OutlineOf(step, model);
  sequence.decoupled = model.info.decoupled();
  sequence.idle_limit = model.sequence_idle_limit;
}

void Sequences::SaveLastSteps() {
  for (const Entry& entry : sequences_) {
    if (entry.second.state == State::kOpen) {
      Save(entry, /*lost=*/false, /*with_last_steps=*/true);
    }
  }
}

Bill Sequences::BillFor(Entry& entry) {
  auto& [key, sequence] = entry;
  sequence.owner = sessions_.Find(key.session);
  return quotas_.ForOne(Resource::kSequences, key.uid, sequence.owner.get());
}

void Sequences::Save(const Entry& entry, bool lost, bool with_last_steps) {
  const auto& [key, sequence] = entry;
  saved::Item item;
  saved::Sequence& saved = *item.mutable_sequence();
  *saved.mutable_owner() = OwnerOf(key);
  SetId(sequence.id.value(), saved);
  saved.set_lost(lost);
  *saved.mutable_outline() = sequence.outline;
  saved.set_decoupled(sequence.decoupled);
  saved.set_relayed(sequence.relayed);
  saved.set_on_ensemble(sequence.held_on == HeldIds::kEveryModel);
  saved.set_idle_limit_us(sequence.idle_limit.count());
  if (with_last_steps) {
    for (const auto& [caller, number] : sequence.last_steps) {
      (*saved.mutable_last_steps())[Number(caller)] = number;
    }
  }
  journal_.Put(JournalKey(saved.owner()), item);
}

void Sequences::Adopt(const saved::Sequence& saved) {
  const saved::Sequence::Owner& owner = saved.owner();
  const SequenceKey key(SessionId{owner.session_id()}, owner.uid(), owner.model(), owner.name());
  Entry& entry = *sequences_.try_emplace(key).first;
  entry.second = {.state = saved.lost() ? State::kLost : State::kOpen,
                  .id = saved.has_text_id() ? SequenceId(saved.text_id()) : SequenceId(saved.id()),
                  .held_on = saved.on_ensemble() ? HeldIds::kEveryModel : key.model,
                  .outline = saved.outline(),
                  .decoupled = saved.decoupled(),
                  .relayed = saved.relayed(),
                  .idle_limit = DurationFromMicros(saved.idle_limit_us())};
  for (const auto& [caller, number] : saved.last_steps()) {
    entry.second.last_steps[SessionId{caller}] = number;
  }
  entry.second.charges = Pay(BillFor(entry));
  held_ids_.Claim(*entry.second.id, entry.second.held_on);
  PassTurn(entry);
}

std::unique_ptr<Sequences::Turn> Sequences::Join(const SequenceKey& key, SessionId caller) {
  return std::make_unique<Turn>(*this, *sequences_.try_emplace(key).first, caller);
}

Result<> Sequences::ClaimId(Entry& entry, const Model& model) {
  auto& [key, sequence] = entry;
  if (sequence.id) {
    return {};
  }
  sequence.held_on = model.IsEnsemble() ? HeldIds::kEveryModel : key.model;
  const auto claim = [&entry, this](SequenceId id) {
    if (held_ids_.Claim(id, entry.second.held_on)) {
      entry.second.id = std::move(id);
    }
  };
  if (!key.anonymous) {
    claim(key.name);
  }
  if (!sequence.id && !key.anonymous &&
      (key.IsShared() || model.seen_ids != Model::SeenIds::kNone)) {
    return Fail(v1::REASON_SEQUENCE_IN_USE,
                "{} is held by another client, and {}, so no other id can stand in for it",
                Describe(key), key.IsShared() ? "this one is shared" : "the model sees ids");
  }
  while (!sequence.id) {
    // Far from the ids that people choose, yet within every type that a model may declare.
    constexpr uint64_t kFirstPicked = uint64_t{1} << 30;
    const uint64_t number = kFirstPicked + (++last_picked_ % kFirstPicked);
    claim(model.seen_ids == Model::SeenIds::kText
              ? SequenceId(fmt::format("tensorlease-{}", number))
              : SequenceId(number));
  }
  return {};
}

void Sequences::End(const SequenceKey& key, Done<> done) {
  std::unique_ptr<Turn> turn = Join(key, key.session);
  Turn& waiting = *turn;
  waiting.fails_next_ = false;
  waiting.Await([this, turn = std::move(turn), done = std::move(done)]() mutable {
    BeginEnd(std::move(turn), std::move(done));
  });
}

void Sequences::BeginEnd(std::unique_ptr<Turn> turn, Done<> done) {
  auto& [key, sequence] = turn->entry_;
  sequence.state = State::kClosed;
  if (!sequence.id || !SettingsFor(config_, key.model).end_abandoned_sequences) {
    done({});
    return;
  }
  const uint64_t bytes = Add(BytesOfZeros(sequence.outline.inputs()), sequence.output_bytes);
  ReplyPacer::Slot& slot = turn->end_slot_.emplace(
      ends_, scheduler_, key.model, ReplyPacer::Slot::Request{std::max(bytes, kCallBytes)});
  slot.WhenAdmitted([this, turn = std::move(turn), done = std::move(done)]() mutable {
    SendEnd(std::move(turn), std::move(done));
  });
}

void Sequences::SendEnd(std::unique_ptr<Turn> turn, Done<> done) {
  if (!sends_ends_) {
    unsent_ends_.emplace_back(std::move(turn), std::move(done));
    return;
  }
  ++sent_ends_;
  const Sequence& sequence = turn->entry_.second;
  // The turn, and with it the id, is held until the end has returned.
  Done<> ended = [this, turn = std::move(turn),
                  done = std::move(done)](const Result<>& result) mutable {
    --sent_ends_;
    if (!result && result.error().reason() != v1::REASON_SEQUENCE_LOST) {
      Log(Severity::kWarning, "ending {} with zeros: {}", Describe(turn->entry_.first),
          result.error().message());
    }
    turn.reset();
    done({});
  };
  if (const uint64_t bytes = BytesOfZeros(sequence.outline.inputs()); bytes > kMaxUpstreamBytes) {
    ended(Fail(v1::REASON_LIMIT_EXCEEDED, "its inputs take {}, which is more than Triton takes",
               FormatBytes(bytes)));
    return;
  }
  const Submission end = {.request = sequence.outline, .sequence_id = sequence.id};
  if (sequence.decoupled) {
    upstream_.Stream(end, [](const v1::InferResponse&, Task more) { more(); }, std::move(ended));
  } else {
    upstream_.Infer(end,
                    [ended = std::move(ended)](const Result<v1::InferResponse>& reply) mutable {
                      ended(reply ? Result<>() : Forward(reply));
                    });
  }
}

void Sequences::PassTurn(Entry& entry) {
  auto& [key, sequence] = entry;
  if (sequence.state == State::kClosed) {
    ReleaseId(entry);
  }
  if (!sequence.id) {
    sequence.charges.clear();
  }
  if (!sequence.line.empty()) {
    if (Task& ready = sequence.line.front()->on_ready_) {
      scheduler_.Soon(std::exchange(ready, nullptr));
    }
  } else if (sequence.state == State::kClosed) {
    sequences_.erase(sequences_.find(key));
  } else if (key.IsShared() || sequence.relayed) {
    ExpireLater(entry);
  }
}

// No one need end a shared or relayed sequence. When the upstream has forgotten it, its id is free
// for others. A shared one is reported as lost for a while longer, and then forgotten here too.
void Sequences::ExpireLater(Entry& entry) {
  using namespace std::chrono_literals;
  constexpr Duration kLongWhile = 1h;
  Sequence& sequence = entry.second;
  const Duration limit = sequence.idle_limit;
  const Duration delay = sequence.id && limit > 0us ? limit + 1s : kLongWhile;
  sequence.expiry = scheduler_.After(delay, [this, &entry] {
    LeaveLost(entry.second);
    entry.second.state = entry.second.id && entry.first.IsShared() ? State::kLost : State::kClosed;
    ReleaseId(entry);
    PassTurn(entry);
  });
  if (!sequence.id) {
    sequence.place_among_lost = lost_.insert(lost_.end(), &entry);
  }
  if (lost_.size() > kMostLost) {
    sequences_.erase(sequences_.find(lost_.front()->first));
    lost_.pop_front();
  }
}

void Sequences::LeaveLost(Sequence& sequence) {
  if (const auto place = std::exchange(sequence.place_among_lost, std::nullopt)) {
    lost_.erase(*place);
  }
}

void Sequences::ReleaseId(Entry& entry) {
  if (std::optional<SequenceId> id = std::exchange(entry.second.id, std::nullopt)) {
    held_ids_.Release(*id, entry.second.held_on);
    journal_.Erase(JournalKey(OwnerOf(entry.first)));
  }
}

std::vector<SequenceKey> Sequences::KeysOf(SessionId session) const {
  std::vector<SequenceKey> keys;
  auto entry = sequences_.lower_bound(SequenceKey(session, 0, "", v1::Sequence()));
  for (; entry != sequences_.end() && entry->first.session == session; ++entry) {
    keys.push_back(entry->first);
  }
  return keys;
}

void Sequences::EndAll(SessionId session) {
  for (const SequenceKey& key : KeysOf(session)) {
    End(key, [](const Result<>&) {});
  }
}

}  // namespace tensorlease::daemon
