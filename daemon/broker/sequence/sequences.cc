#include "broker/sequence/sequences.h"

#include "base/log.h"
#include "base/text.h"

namespace tensorlease::daemon {

std::unique_ptr<Sequences::Turn> Sequences::Join(SessionId caller, uint32_t uid,
                                                 const std::string& model, const Job::Step& step) {
  const SequenceKey key(caller, uid, model, step.sequence);
  const bool may_be_anothers = step.lenient && !sequences_.contains(key);
  Entry* entry = may_be_anothers ? FindOfAnotherWorker(key, step.start) : nullptr;
  if (entry == nullptr) {
    entry = &*sequences_.try_emplace(key).first;
  }
  return std::make_unique<Turn>(*this, *entry, caller);
}

// Lets a process continue a sequence of another process of the same user, if only one matches. The
// sequence then becomes shared, so that it outlives the process that started it.
Sequences::Entry* Sequences::FindOfAnotherWorker(const SequenceKey& key, bool starts) {
  const auto find = [&](SessionId owner) -> Entry* {
    SequenceKey wanted = key;
    wanted.session = owner;
    const auto found = sequences_.find(wanted);
    return found != sequences_.end() ? &*found : nullptr;
  };
  Entry* shared = find(kNoSession);
  if (shared != nullptr && !shared->second.lenient) {
    return nullptr;
  }
  if (shared != nullptr && shared->second.last_steps.contains(key.session)) {
    return shared;
  }
  if (starts) {
    return nullptr;
  }
  std::vector<Entry*> candidates;
  for (const std::shared_ptr<Session>& session : context_.sessions.All()) {
    Entry* entry = session->ended ? nullptr : find(session->id);
    if (entry != nullptr && entry->second.lenient && entry->second.id) {
      candidates.push_back(entry);
    }
  }
  if (shared != nullptr || candidates.size() != 1) {
    return candidates.empty() ? shared : nullptr;
  }
  context_.journal.Erase(candidates.front()->first.InJournal());
  auto node = sequences_.extract(candidates.front()->first);
  node.key().session = kNoSession;
  Entry& entry = *sequences_.insert(std::move(node)).position;
  entry.second.charges.clear();
  entry.second.charges = Pay(BillFor(entry));
  Save(entry);
  return &entry;
}

Result<> Sequences::Open(Entry& entry, const Model& model) {
  if (entry.second.charges.empty()) {
    Result<Charges> charges = PayIfItFits(BillFor(entry));
    RETURN_IF_ERROR(charges);
    entry.second.charges = std::move(*charges);
  }
  return ClaimId(entry, model);
}

Bill Sequences::BillFor(Entry& entry) {
  auto& [key, sequence] = entry;
  sequence.owner = context_.sessions.Find(key.session);
  return context_.quotas.ForOne(Resource::kSequences, key.uid, sequence.owner.get());
}

Result<> Sequences::ClaimId(Entry& entry, const Model& model) {
  auto& [key, sequence] = entry;
  if (sequence.id) {
    return {};
  }
  // Hold the id on a stateless model too, because it may pass the id on to another model.
  sequence.held_on =
      model.stateful_models.empty() ? HeldIds::Models{key.model} : model.stateful_models;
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
                key.Describe(), key.IsShared() ? "this one is shared" : "the model sees ids");
  }
  while (!sequence.id) {
    claim(PickId(/*as_text=*/model.seen_ids == Model::SeenIds::kText));
  }
  return {};
}

SequenceId Sequences::PickId(bool as_text) {
  // Far from the ids that people choose, yet within every type that a model may declare.
  constexpr uint64_t kFirstPicked = uint64_t{1} << 30;
  while (true) {
    const uint64_t number = kFirstPicked + (++last_picked_ % kFirstPicked);
    SequenceId id = as_text ? SequenceId(fmt::format("tensorlease-{}", number)) : number;
    if (!held_ids_.IsHeld(id)) {
      return id;
    }
  }
}

void Sequences::End(const SequenceKey& key, Done<> done) {
  auto turn = std::make_unique<Turn>(*this, *sequences_.try_emplace(key).first, key.session);
  turn->fails_next_ = false;
  context_.scheduler.Soon([this, turn = std::move(turn), done = std::move(done)]() mutable {
    AwaitEnd(std::move(turn), std::move(done));
  });
}

void Sequences::EndAll(SessionId session, const std::set<SequenceKey>& except) {
  for (const SequenceKey& key : KeysOf(session)) {
    if (!except.contains(key)) {
      End(key, [](const Result<>&) {});
    }
  }
}

std::set<SequenceKey> Sequences::LenientOf(SessionId session) const {
  std::set<SequenceKey> lenient;
  for (const SequenceKey& key : KeysOf(session)) {
    if (sequences_.at(key).lenient) {
      lenient.insert(key);
    }
  }
  return lenient;
}

void Sequences::AwaitEnd(std::unique_ptr<Turn> turn, Done<> done) {
  auto& [key, sequence] = turn->entry_;
  // The stream of an earlier step may stay open until the end has arrived.
  const bool follows_stream = sequence.streams && !sequence.begun.empty();
  const Plan plan = {.streams = true,
                     .channel = follows_stream ? sequence.begun.back()->channel_ : 0};
  Turn& place = *turn;
  if (!place.MayGo(plan)) {
    place.WhenChanged([this, turn = std::move(turn), done = std::move(done)]() mutable {
      AwaitEnd(std::move(turn), std::move(done));
    });
    return;
  }
  place.MoveToBegun(plan.channel, /*ends=*/true);
  sequence.state = State::kClosed;
  sequence.state_serial = place.serial_;
  if (!sequence.id || !SettingsFor(context_.config, key.model).end_abandoned_sequences) {
    done({});
    return;
  }
  const uint64_t bytes =
      Add(context_.upstream.SizeOfEnding(sequence.ending), sequence.last_reply.output_bytes);
  // This minimum size limits the ends in flight to 2,048.
  const ReplyPacer::Slot::Request request = {std::max(bytes, kMostBytesOfEnds / 2048)};
  place.end_slot_.emplace(ends_, context_.scheduler, key.model, request)
      .WhenAdmitted([this, turn = std::move(turn), done = std::move(done)]() mutable {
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
  const Dispatch dispatch = {
      .sequence_id = sequence.id, .channel = turn->channel_, .is_step = true};
  // The turn, and with it the id, is held until the end has returned.
  auto ended = [this, turn = std::move(turn),
                done = std::move(done)](const Result<>& result) mutable {
    --sent_ends_;
    if (!result && result.error().reason() != v1::REASON_SEQUENCE_LOST) {
      Log(Severity::kWarning, "ending {} with zeros: {}", turn->entry_.first.Describe(),
          result.error().message());
    }
    turn.reset();
    done({});
  };
  context_.upstream.EndSequence(sequence.ending, dispatch, sequence.streams, std::move(ended));
}

// Runs whenever the line has changed.
void Sequences::Review(Entry& entry) {
  auto& [key, sequence] = entry;
  if (sequence.state == State::kClosed && sequence.begun.empty()) {
    ReleaseId(entry);
  }
  if (!sequence.waiting.empty()) {
    if (Task& changed = sequence.waiting.front()->on_changed_) {
      context_.scheduler.Soon(std::exchange(changed, nullptr));
    }
  } else if (!sequence.begun.empty()) {
    return;
  } else if (sequence.state == State::kClosed) {
    sequences_.erase(sequences_.find(key));
  } else if (key.IsShared() || sequence.lenient) {
    ExpireLater(entry);
  }
}

// A shared or lenient sequence may never be ended, so free its id once the upstream has expired it.
// A shared one is reported as lost for a while longer, and then forgotten.
void Sequences::ExpireLater(Entry& entry) {
  using namespace std::chrono_literals;
  constexpr Duration kLongWhile = 1h;
  constexpr size_t kMostLost = 16384;
  Sequence& sequence = entry.second;
  const Duration limit = sequence.idle_limit;
  const Duration delay = sequence.id && limit > 0us ? limit + 1s : kLongWhile;
  sequence.expiry = context_.scheduler.After(delay, [this, &entry] {
    LeaveLost(entry.second);
    const bool is_reported = entry.second.id && entry.first.IsShared() && !entry.second.lenient;
    entry.second.state = is_reported ? State::kLost : State::kClosed;
    ReleaseId(entry);
    Review(entry);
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
    context_.journal.Erase(entry.first.InJournal());
  }
  entry.second.charges.clear();
}

std::vector<SequenceKey> Sequences::KeysOf(SessionId session) const {
  std::vector<SequenceKey> keys;
  auto entry = sequences_.lower_bound(SequenceKey(session, 0, "", v1::Sequence()));
  for (; entry != sequences_.end() && entry->first.session == session; ++entry) {
    keys.push_back(entry->first);
  }
  return keys;
}

void Sequences::Save(const Entry& entry, bool with_last_steps) {
  const auto& [key, sequence] = entry;
  saved::Item item;
  saved::Sequence& saved = *item.mutable_sequence();
  *saved.mutable_owner() = key.ToSaved();
  SetId(sequence.id.value(), saved);
  saved.set_lost(sequence.state == State::kLost);
  *saved.mutable_outline() = sequence.ending;
  saved.set_decoupled(sequence.streams);
  saved.set_relayed(sequence.lenient);
  saved.mutable_held_on()->Assign(sequence.held_on.begin(), sequence.held_on.end());
  saved.set_idle_limit_us(sequence.idle_limit.count());
  if (with_last_steps) {
    for (const auto& [caller, number] : sequence.last_steps) {
      (*saved.mutable_last_steps())[Number(caller)] = number;
    }
  }
  context_.journal.Put(key.InJournal(), item);
}

void Sequences::SaveLastSteps() {
  for (const Entry& entry : sequences_) {
    if (entry.second.state == State::kOpen) {
      Save(entry, /*with_last_steps=*/true);
    }
  }
}

void Sequences::Adopt(const saved::Sequence& saved) {
  const saved::Sequence::Owner& owner = saved.owner();
  const SequenceKey key(SessionId{owner.session_id()}, owner.uid(), owner.model(), owner.name());
  Entry& entry = *sequences_.try_emplace(key).first;
  Sequence& sequence = entry.second;
  sequence = {.state = saved.lost() ? State::kLost : State::kOpen,
              .id = saved.has_text_id() ? SequenceId(saved.text_id()) : SequenceId(saved.id()),
              .held_on = {saved.held_on().begin(), saved.held_on().end()},
              .ending = saved.outline(),
              .streams = saved.decoupled(),
              .lenient = saved.relayed(),
              .idle_limit = DurationFromMicros(saved.idle_limit_us())};
  if (sequence.held_on.empty()) {
    sequence.held_on = {saved.on_ensemble() ? Model::kAnyModel : key.model};
  }
  for (const auto& [caller, number] : saved.last_steps()) {
    sequence.last_steps[SessionId{caller}] = number;
  }
  sequence.charges = Pay(BillFor(entry));
  held_ids_.Claim(*sequence.id, sequence.held_on);
  Review(entry);
}

}  // namespace tensorlease::daemon
