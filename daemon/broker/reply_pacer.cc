#include "broker/reply_pacer.h"

#include <algorithm>

#include "broker/arithmetic.h"

namespace tensorlease::daemon {

bool ReplyPacer::HasRoom(const PerModel& model, const Slot& slot) const {
  if (unread_.Used() >= limit_) {
    return false;
  }
  const uint64_t each = model.reply_bytes.value_or(slot.request_.guessed_bytes);
  return model.expected == 0 || slot.request_.goes_first ||
         Add(unread_.Used(), Multiply(model.expected + 1, each)) <= limit_;
}

void ReplyPacer::AdmitWaiting(PerModel& model) {
  while (!model.waiting.empty() && HasRoom(model, *model.waiting.front())) {
    Slot& slot = *model.waiting.front();
    model.waiting.pop_front();
    ++model.expected;
    slot.place_.reset();
    if (slot.on_admitted_) {
      slot.scheduler_.Soon(std::exchange(slot.on_admitted_, nullptr));
    }
  }
}

ReplyPacer::Slot::Slot(std::shared_ptr<ReplyPacer> pacer, Scheduler& scheduler,
                       const std::string& model, Request request)
    : pacer_(std::move(pacer)),
      scheduler_(scheduler),
      model_(pacer_->models_[model]),
      request_(request) {
  std::list<Slot*>& waiting = model_.waiting;
  if ((waiting.empty() || request.goes_first) && pacer_->HasRoom(model_, *this)) {
    ++model_.expected;
  } else {
    place_ = waiting.insert(request.goes_first ? waiting.begin() : waiting.end(), this);
  }
}

ReplyPacer::Slot::~Slot() {
  if (place_) {
    model_.waiting.erase(*place_);
  } else {
    --model_.expected;
  }
  pacer_->AdmitWaiting(model_);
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
