// Bounds the memory that replies to one connection use in the daemon. A reply cannot be refused
// once its request has been sent. So a request waits while its model's expected replies, plus those
// that the client has not read, would exceed the limit. A stream waits in the same way before each
// response.
//
// Until a model's first reply shows its size, only a few replies are accepted at once. Further
// requests are still sent, but their replies are deferred: they stay in the upstream until there is
// room.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/scheduler.h"
#include "broker/arithmetic.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {

class ReplyPacer {
 public:
  // A request's place, first among those that wait and then among those whose replies are expected.
  class Slot;
  // Counts a reply for as long as it waits for its client.
  class UnreadReply;

  explicit ReplyPacer(uint64_t limit) : limit_(limit) {}

  bool MustDefer(const std::string& model) const {
    // Keep the other half of the slots for deferred replies, in case these requests hang.
    const auto found = models_.find(model);
    return found != models_.end() && !found->second.reply_bytes &&
           found->second.expected >= kMostOfUnknownSize / 2;
  }

 private:
  static constexpr uint64_t kMostOfUnknownSize = 8;

  struct PerModel {
    // The size of the model's recent replies.
    std::optional<uint64_t> reply_bytes;
    uint64_t expected = 0;
    std::list<Slot*> waiting;
    // Streams that have had a response, by age. The oldest never waits: a client that reads them
    // one after another leaves the responses of the others unread meanwhile.
    std::map<uint64_t, Slot*> streams;
  };

  uint64_t limit_;
  uint64_t slots_made_ = 0;
  Account unread_;
  // Each model has the whole limit, so that one that hangs does not hold up the others.
  std::map<std::string, PerModel> models_;
};

class ReplyPacer::Slot : Immovable {
 public:
  struct Claim {
    // The reply's size, until the model has sent one.
    uint64_t guessed_bytes = 0;
    // The guess is a declared size, so it remains a minimum: the last reply may have had fewer
    // rows.
    bool is_declared = false;
    // Earlier requests may be waiting for this one, so it must not wait for them.
    bool goes_first = false;
    // Its reply is waiting in the upstream, and there is no guess.
    bool is_deferred = false;
  };

  Slot(std::shared_ptr<ReplyPacer> pacer, Scheduler& scheduler, const std::string& model,
       Claim claim)
      : pacer_(std::move(pacer)),
        scheduler_(scheduler),
        model_(pacer_->models_[model]),
        claim_(claim) {
    Enter();
  }

  ~Slot() {
    if (place_) {
      model_.waiting.erase(*place_);
    } else if (!paused_) {
      --model_.expected;
    }
    model_.streams.erase(number_);
    AdmitWaiting(model_);
  }

  bool IsAdmitted() const { return !place_; }

  // `admitted` may run at once. After Pause, this asks for room again.
  void WhenAdmitted(Task admitted) {
    if (std::exchange(paused_, false)) {
      Enter();
    }
    if (IsAdmitted()) {
      admitted();
    } else {
      on_admitted_ = std::move(admitted);
    }
  }

  void NoteReply(uint64_t bytes) {
    model_.reply_bytes = std::max(bytes, model_.reply_bytes.value_or(0) / 2);
  }

  // A stream's response has been passed on, and none is expected for now.
  void Pause() {
    if (IsAdmitted() && !std::exchange(paused_, true)) {
      --model_.expected;
      model_.streams.emplace(number_, this);
      AdmitWaiting(model_);
    }
  }

  static void AdmitWaiting(PerModel& model) {
    if (!model.streams.empty()) {
      model.streams.begin()->second->Admit();
    }
    while (!model.waiting.empty() && model.waiting.front()->HasRoom()) {
      model.waiting.front()->Admit();
    }
  }

 private:
  bool HasRoom() const {
    const uint64_t limit = pacer_->limit_;
    const uint64_t unread = pacer_->unread_.Used();
    const uint64_t guess = claim_.is_deferred ? limit / kMostOfUnknownSize : claim_.guessed_bytes;
    const uint64_t each =
        std::max(model_.reply_bytes.value_or(guess), claim_.is_declared ? guess : 0);
    // Deferred replies all come at once, and gRPC's buffers hold each a second time meanwhile. So
    // they get only a share of the room.
    const uint64_t share = claim_.is_deferred && model_.reply_bytes ? kMostOfUnknownSize : 1;
    const uint64_t total = Add(unread, Multiply((model_.expected + 1) * share, each));
    return unread < limit && (model_.expected == 0 || claim_.goes_first || total <= limit);
  }

  void Enter() {
    std::list<Slot*>& waiting = model_.waiting;
    const bool is_oldest_stream = !model_.streams.empty() && model_.streams.begin()->second == this;
    if (is_oldest_stream || ((waiting.empty() || claim_.goes_first) && HasRoom())) {
      ++model_.expected;
    } else {
      place_ = waiting.insert(claim_.goes_first ? waiting.begin() : waiting.end(), this);
    }
  }

  // Does nothing unless it is waiting.
  void Admit() {
    if (const auto place = std::exchange(place_, std::nullopt)) {
      model_.waiting.erase(*place);
      ++model_.expected;
      scheduler_.Soon(std::move(on_admitted_));
    }
  }

  std::shared_ptr<ReplyPacer> pacer_;
  Scheduler& scheduler_;
  PerModel& model_;
  const Claim claim_;
  const uint64_t number_ = ++pacer_->slots_made_;
  bool paused_ = false;
  std::optional<std::list<Slot*>::iterator> place_;
  // A slot that must wait is given this at once.
  Task on_admitted_;
};

class ReplyPacer::UnreadReply {
 public:
  UnreadReply() = default;
  UnreadReply(std::shared_ptr<ReplyPacer> pacer, uint64_t bytes)
      : pacer_(std::move(pacer)), charge_(pacer_->unread_, bytes) {}
  UnreadReply(UnreadReply&& other) noexcept = default;

  ~UnreadReply() {
    charge_ = {};
    if (pacer_ != nullptr) {
      for (auto& [name, model] : pacer_->models_) {
        Slot::AdmitWaiting(model);
      }
    }
  }

 private:
  std::shared_ptr<ReplyPacer> pacer_;
  Charge charge_;
};

}  // namespace tensorlease::daemon
