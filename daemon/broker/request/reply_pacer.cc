#include "broker/request/reply_pacer.h"

#include <algorithm>

#include "broker/arithmetic.h"

namespace tensorlease::daemon {

bool ReplyPacer::MustDefer(const std::string& model) const {
  // Keep the other half of the slots for deferred replies, in case these requests hang.
  const auto found = models_.find(model);
  return found != models_.end() && !found->second.reply_bytes &&
         found->second.expected >= kMostOfUnknownSize / 2;
}

bool ReplyPacer::HasRoom(const PerModel& model, const Slot& slot) const {
  if (unread_.Used() >= limit_) {
    return false;
  }
  const uint64_t guess = slot.request_.guessed_bytes;
  const uint64_t each =
      std::max(model.reply_bytes.value_or(guess), slot.request_.is_declared ? guess : 0);
  // Deferred replies all come at once, and gRPC's buffers hold each a second time meanwhile. So
  // they get only a share of the room.
  const uint64_t share = slot.request_.is_deferred && model.reply_bytes ? kMostOfUnknownSize : 1;
  return model.expected == 0 || slot.request_.goes_first ||
         Add(unread_.Used(), Multiply((model.expected + 1) * share, each)) <= limit_;
}

void ReplyPacer::AdmitWaiting(PerModel& model) {
  if (!model.streams.empty()) {
    model.streams.begin()->second->Admit();
  }
  while (!model.waiting.empty() && HasRoom(model, *model.waiting.front())) {
    model.waiting.front()->Admit();
  }
}

ReplyPacer::Slot::Slot(std::shared_ptr<ReplyPacer> pacer, Scheduler& scheduler,
                       const std::string& model, Request request)
    : pacer_(std::move(pacer)),
      scheduler_(scheduler),
      model_(pacer_->models_[model]),
      request_(request),
      number_(++pacer_->slots_made_) {
  Enter();
}

void ReplyPacer::Slot::Enter() {
  std::list<Slot*>& waiting = model_.waiting;
  const bool is_oldest_stream = !model_.streams.empty() && model_.streams.begin()->second == this;
  if (is_oldest_stream ||
      ((waiting.empty() || request_.goes_first) && pacer_->HasRoom(model_, *this))) {
    ++model_.expected;
  } else {
    place_ = waiting.insert(request_.goes_first ? waiting.begin() : waiting.end(), this);
  }
}

// Does nothing unless it is waiting.
void ReplyPacer::Slot::Admit() {
  if (const auto place = std::exchange(place_, std::nullopt)) {
    model_.waiting.erase(*place);
    ++model_.expected;
    if (on_admitted_) {
      scheduler_.Soon(std::exchange(on_admitted_, nullptr));
    }
  }
}

ReplyPacer::Slot::~Slot() {
  if (place_) {
    model_.waiting.erase(*place_);
  } else if (!paused_) {
    --model_.expected;
  }
  model_.streams.erase(number_);
  pacer_->AdmitWaiting(model_);
}

void ReplyPacer::Slot::Pause() {
  if (IsAdmitted() && !std::exchange(paused_, true)) {
    --model_.expected;
    model_.streams.emplace(number_, this);
    pacer_->AdmitWaiting(model_);
  }
}

void ReplyPacer::Slot::Renew(Task admitted) {
  if (std::exchange(paused_, false)) {
    Enter();
  }
  if (IsAdmitted()) {
    admitted();
  } else {
    on_admitted_ = std::move(admitted);
  }
}

void ReplyPacer::Slot::WhenAdmitted(Task admitted) {
  if (IsAdmitted()) {
    scheduler_.Soon(std::move(admitted));
  } else {
    on_admitted_ = std::move(admitted);
  }
}

void ReplyPacer::Slot::NoteReply(uint64_t bytes) {
  model_.reply_bytes = std::max(bytes, model_.reply_bytes.value_or(0) / 2);
}

ReplyPacer::UnreadReply::~UnreadReply() {
  if (pacer_ == nullptr) {
    return;
  }
  charge_ = {};
  for (auto& [name, model] : pacer_->models_) {
    pacer_->AdmitWaiting(model);
  }
}

}  // namespace tensorlease::daemon
