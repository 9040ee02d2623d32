#include "broker/sequence/sequences.h"

#include <algorithm>
#include <functional>

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {
namespace {

void SetId(const SequenceId& id, auto& message) {
  if (const auto* text = std::get_if<std::string>(&id)) {
    message.set_text_id(*text);
  } else {
    message.set_id(std::get<uint64_t>(id));
  }
}

saved::Sequence::Owner ToSaved(const SequenceKey& key) {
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

SequenceId NameOf(const v1::Sequence& sequence) {
  if (sequence.has_text_id()) {
    return sequence.text_id();
  }
  return sequence.has_handle() ? sequence.handle() : sequence.id();
}

std::string SequenceKey::Describe() const {
  if (anonymous) {
    return fmt::format("the sequence on model {}", Quoted(model));
  }
  const auto* text = std::get_if<std::string>(&name);
  return fmt::format("sequence {} on model {}",
                     text != nullptr ? Quoted(*text) : std::to_string(std::get<uint64_t>(name)),
                     Quoted(model));
}

Sequences::Sequence& Sequences::Find(const SequenceKey& key) {
  const auto found = sequences_.find(key);
  return found != sequences_.end() ? found->second
                                   : sequences_.emplace(key, Sequence{.key = key}).first->second;
}

std::unique_ptr<Sequences::Turn> Sequences::Join(SessionId caller, uint32_t uid, const Job& job) {
  const SequenceKey key(caller, uid, job.model, job.step->sequence);
  const bool may_be_anothers = job.step->lenient && !sequences_.contains(key);
  Sequence* anothers = may_be_anothers ? FindOfAnotherWorker(key, job.step->start) : nullptr;
  return std::make_unique<Turn>(*this, anothers != nullptr ? *anothers : Find(key), caller);
}

// Lets a process continue a sequence of another process of the same user, if only one matches. The
// sequence then becomes shared, so that it outlives the process that started it.
Sequences::Sequence* Sequences::FindOfAnotherWorker(const SequenceKey& key, bool starts) {
  auto find = [this, wanted = key](SessionId owner) mutable {
    wanted.session = owner;
    const auto found = sequences_.find(wanted);
    return found != sequences_.end() ? &found->second : nullptr;
  };
  Sequence* shared = find(kNoSession);
  if (shared != nullptr && shared->IsLenient() &&
      shared->last_steps.contains(Number(key.session))) {
    return shared;
  }
  if (starts || (shared != nullptr && !shared->IsLenient())) {
    return nullptr;
  }
  std::vector<Sequence*> candidates;
  for (const std::shared_ptr<Session>& session : context_.sessions.All()) {
    Sequence* owned = session->ended ? nullptr : find(session->id);
    if (owned != nullptr && owned->IsLenient() && owned->id) {
      candidates.push_back(owned);
    }
  }
  if (shared != nullptr || candidates.size() != 1) {
    return candidates.empty() ? shared : nullptr;
  }
  Sequence& sequence = *candidates.front();
  context_.journal.Erase(JournalKey(ToSaved(sequence.key)));
  auto node = sequences_.extract(sequence.key);
  sequence.key.session = kNoSession;
  node.key() = sequence.key;
  sequences_.insert(std::move(node));
  sequence.charges.clear();
  sequence.charges = Pay(BillFor(sequence));
  Save(sequence);
  return &sequence;
}

Bill Sequences::BillFor(Sequence& sequence) {
  sequence.owner = context_.sessions.Find(sequence.key.session);
  return context_.quotas.ForOne(Resource::kSequences, sequence.key.uid, sequence.owner.get());
}

// Charges for the sequence, and gives it an id.
Result<> Sequences::Open(Sequence& sequence, const Model& model) {
  if (sequence.id) {
    return {};
  }
  ASSIGN_OR_RETURN(charges, PayIfItFits(BillFor(sequence)));
  const SequenceKey& key = sequence.key;
  sequence.saved.mutable_held_on()->Assign(model.stateful_models.begin(),
                                           model.stateful_models.end());
  // Hold the id on a stateless model too, because it may pass the id on to another model.
  if (model.stateful_models.empty()) {
    sequence.saved.add_held_on(key.model);
  }
  if (!key.anonymous && !Claim(sequence, key.name) &&
      (key.IsShared() || model.seen_ids != Model::SeenIds::kNone)) {
    return Fail(v1::REASON_SEQUENCE_IN_USE,
                "{} is held by another client, and {}, so no other id can stand in for it",
                key.Describe(), key.IsShared() ? "this one is shared" : "the model sees ids");
  }
  if (!sequence.id) {
    Claim(sequence, PickId(/*as_text=*/model.seen_ids == Model::SeenIds::kText));
  }
  sequence.charges = std::move(charges);
  return {};
}

// Takes the id, unless it is held on one of the sequence's models.
bool Sequences::Claim(Sequence& sequence, const SequenceId& id) {
  const auto is_held_on = [&](const std::string& model) {
    return model == Model::kAnyModel ? IsHeld(id) : held_ids_.contains({id, model});
  };
  if (held_ids_.contains({id, Model::kAnyModel}) ||
      std::ranges::any_of(sequence.saved.held_on(), is_held_on)) {
    return false;
  }
  for (const std::string& model : sequence.saved.held_on()) {
    held_ids_.emplace(id, model);
  }
  sequence.id = id;
  return true;
}

bool Sequences::IsHeld(const SequenceId& id) const {
  const auto first = held_ids_.lower_bound({id, ""});
  return first != held_ids_.end() && first->first == id;
}

SequenceId Sequences::PickId(bool as_text) {
  // Far from the ids that people choose, yet within every type that a model may declare.
  constexpr uint64_t kFirstPicked = uint64_t{1} << 30;
  while (true) {
    const uint64_t number = kFirstPicked + (++last_picked_ % kFirstPicked);
    SequenceId id = as_text ? SequenceId(fmt::format("tensorlease-{}", number)) : number;
    if (!IsHeld(id)) {
      return id;
    }
  }
}

// It holds its turn, and with that the id, until the end has returned.
struct Sequences::OwnEnd {
  std::optional<Turn> turn;
  std::optional<ReplyPacer::Slot> slot;
  Done<> done;
};

void Sequences::End(const SequenceKey& key, Done<> done) {
  const auto end = std::make_shared<OwnEnd>();
  end->turn.emplace(*this, Find(key), key.session);
  end->turn->fails_next_ = false;
  end->done = std::move(done);
  context_.scheduler.Soon(std::bind_front(&Sequences::AwaitEnd, this, end));
}

void Sequences::EndAll(SessionId session, const std::set<SequenceKey>* keep) {
  for (const Sequence* sequence : OwnedBy(session)) {
    if (keep == nullptr || (!sequence->IsLenient() && !keep->contains(sequence->key))) {
      End(sequence->key, [](const Result<>&) {});
    }
  }
}

void Sequences::AwaitEnd(const std::shared_ptr<OwnEnd>& end) {
  Turn& turn = *end->turn;
  Sequence& sequence = turn.sequence_;
  // The stream of an earlier step may stay open until the end has arrived.
  const bool follows_stream = sequence.saved.decoupled() && !sequence.begun.empty();
  const Plan plan = {.streams = true,
                     .channel = follows_stream ? sequence.begun.back()->channel_ : 0};
  if (!turn.MayGo(plan)) {
    turn.WhenChanged(std::bind_front(&Sequences::AwaitEnd, this, end));
    return;
  }
  turn.MoveToBegun(plan.channel, /*ends=*/true);
  sequence.state = State::kClosed;
  sequence.state_serial = turn.serial_;
  if (!sequence.id || !SettingsFor(context_.config, sequence.key.model).end_abandoned_sequences) {
    end->done({});
    return;
  }
  const uint64_t bytes = Add(context_.upstream.SizeOfEnding(sequence.saved.outline()),
                             sequence.last_reply.output_bytes);
  // This minimum size limits the ends in flight to 2,048.
  const ReplyPacer::Slot::Claim claim = {std::max(bytes, kMostBytesOfEnds / 2048)};
  end->slot.emplace(ends_, context_.scheduler, sequence.key.model, claim);
  end->slot->WhenAdmitted(std::bind_front(&Sequences::SendEnd, this, end));
}

void Sequences::SendEnd(const std::shared_ptr<OwnEnd>& end) {
  if (!sends_ends_) {
    unsent_ends_.push_back(end);
    return;
  }
  ++sent_ends_;
  const Sequence& sequence = end->turn->sequence_;
  const Dispatch dispatch = {
      .sequence_id = sequence.id, .channel = end->turn->channel_, .is_step = true};
  auto ended = [this, end, &sequence](const Result<>& result) {
    --sent_ends_;
    if (!result && result.error().reason() != v1::REASON_SEQUENCE_LOST) {
      Log(Severity::kWarning, "ending {} with zeros: {}", sequence.key.Describe(),
          result.error().message());
    }
    end->turn.reset();
    end->done({});
  };
  context_.upstream.EndSequence(sequence.saved.outline(), dispatch, sequence.saved.decoupled(),
                                std::move(ended));
}

// Runs whenever the line has changed.
void Sequences::Review(Sequence& sequence) {
  if (sequence.state == State::kClosed && sequence.begun.empty()) {
    ReleaseId(sequence);
  }
  if (!sequence.waiting.empty()) {
    if (Task& changed = sequence.waiting.front()->on_changed_) {
      context_.scheduler.Soon(std::exchange(changed, nullptr));
    }
  } else if (!sequence.begun.empty()) {
    return;
  } else if (sequence.state == State::kClosed) {
    sequences_.erase(sequences_.find(sequence.key));
  } else if (sequence.key.IsShared() || sequence.IsLenient()) {
    ExpireLater(sequence);
  }
}

// A shared or lenient sequence may never be ended, so free its id once the upstream has expired it.
// A shared one is reported as lost for a while longer, and then forgotten.
void Sequences::ExpireLater(Sequence& sequence) {
  using namespace std::chrono_literals;
  constexpr Duration kLongWhile = 1h;
  constexpr size_t kMostLost = 16384;
  const Duration limit = DurationFromMicros(sequence.saved.idle_limit_us());
  const Duration delay = sequence.id && limit > 0us ? limit + 1s : kLongWhile;
  sequence.expiry = context_.scheduler.After(delay, [this, &sequence] {
    lost_.erase(sequence.lost_serial);
    const bool is_reported = sequence.id && sequence.key.IsShared() && !sequence.IsLenient();
    sequence.state = is_reported ? State::kLost : State::kClosed;
    ReleaseId(sequence);
    Review(sequence);
  });
  if (!sequence.id) {
    sequence.lost_serial = ++last_serial_;
    lost_.emplace(sequence.lost_serial, &sequence);
  }
  if (lost_.size() > kMostLost) {
    sequences_.erase(sequences_.find(lost_.extract(lost_.begin()).mapped()->key));
  }
}

void Sequences::ReleaseId(Sequence& sequence) {
  if (const std::optional<SequenceId> id = std::exchange(sequence.id, std::nullopt)) {
    for (const std::string& model : sequence.saved.held_on()) {
      held_ids_.erase({*id, model});
    }
    context_.journal.Erase(JournalKey(ToSaved(sequence.key)));
    sequence.charges.clear();
  }
}

std::vector<const Sequences::Sequence*> Sequences::OwnedBy(SessionId session) const {
  std::vector<const Sequence*> owned;
  auto entry = sequences_.lower_bound(SequenceKey(session, 0, "", v1::Sequence()));
  for (; entry != sequences_.end() && entry->first.session == session; ++entry) {
    owned.push_back(&entry->second);
  }
  return owned;
}

void Sequences::Save(const Sequence& sequence, bool with_last_steps) {
  saved::Item item;
  saved::Sequence& saved = *item.mutable_sequence();
  saved = sequence.saved;
  *saved.mutable_owner() = ToSaved(sequence.key);
  SetId(sequence.id.value(), saved);
  // A lost sequence that is starting again is saved as lost, since that start may never run.
  saved.set_lost(sequence.state == State::kLost);
  if (with_last_steps) {
    saved.mutable_last_steps()->insert(sequence.last_steps.begin(), sequence.last_steps.end());
  }
  context_.journal.Put(JournalKey(saved.owner()), item);
}

void Sequences::SaveLastSteps() {
  for (const auto& [key, sequence] : sequences_) {
    if (sequence.state == State::kOpen) {
      Save(sequence, /*with_last_steps=*/true);
    }
  }
}

void Sequences::Adopt(const saved::Sequence& saved) {
  const saved::Sequence::Owner& owner = saved.owner();
  Sequence& sequence =
      Find({SessionId{owner.session_id()}, owner.uid(), owner.model(), owner.name()});
  sequence.state = saved.lost() ? State::kLost : State::kOpen;
  sequence.id = saved.has_text_id() ? SequenceId(saved.text_id()) : SequenceId(saved.id());
  sequence.last_steps.insert(saved.last_steps().begin(), saved.last_steps().end());
  sequence.saved = saved;
  sequence.saved.clear_last_steps();
  if (saved.held_on().empty()) {
    sequence.saved.add_held_on(saved.on_ensemble() ? Model::kAnyModel : owner.model());
  }
  sequence.charges = Pay(BillFor(sequence));
  Claim(sequence, *sequence.id);
  Review(sequence);
}

}  // namespace tensorlease::daemon
