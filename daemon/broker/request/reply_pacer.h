// Bounds the memory that replies to one connection use in the daemon. A reply cannot be refused
// once its request has been sent. So a request waits while its model's expected replies, plus those
// that the client has not read, would exceed the limit. A stream waits in the same way before each
// response.
//
// Until a model's first reply shows its size, only a few replies are accepted at once. Further
// requests are still sent, but their replies are deferred: they stay in the upstream until there is
// room.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/scheduler.h"
#include "broker/quota/account.h"

namespace tensorlease::daemon {

class ReplyPacer {
 public:
  // A request's place, first among those that wait and then among those whose replies are expected.
  class Slot;
  // Counts a reply for as long as it waits for its client.
  class UnreadReply;

  explicit ReplyPacer(uint64_t limit) : limit_(limit) {}

  bool MustDefer(const std::string& model) const;
  uint64_t GuessForDeferredReply() const { return limit_ / kMostOfUnknownSize; }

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

  bool HasRoom(const PerModel& model, const Slot& slot) const;
  void AdmitWaiting(PerModel& model);

  uint64_t limit_;
  uint64_t slots_made_ = 0;
  Account unread_;
  // Each model has the whole limit, so that one that hangs does not hold up the others.
  std::map<std::string, PerModel> models_;
};

class ReplyPacer::Slot {
 public:
  struct Request {
    // The reply's size, until the model has sent one.
    uint64_t guessed_bytes = 0;
    // The guess is a declared size, so it remains a minimum: the last reply may have had fewer
    // rows.
    bool is_declared = false;
    // Earlier requests may be waiting for this one, so it must not wait for them.
    bool goes_first = false;
    // Its reply is waiting in the upstream.
    bool is_deferred = false;
  };

  Slot(std::shared_ptr<ReplyPacer> pacer, Scheduler& scheduler, const std::string& model,
       Request request);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  bool IsAdmitted() const { return !place_; }
  void WhenAdmitted(Task admitted);
  void NoteReply(uint64_t bytes);

  // A stream's response has been passed on, and none is expected until Renew.
  void Pause();
  // `admitted` asks for the next response. It may run at once.
  void Renew(Task admitted);

 private:
  friend class ReplyPacer;
  void Enter();
  void Admit();

  std::shared_ptr<ReplyPacer> pacer_;
  Scheduler& scheduler_;
  PerModel& model_;
  Request request_;
  uint64_t number_;
  bool paused_ = false;
  std::optional<std::list<Slot*>::iterator> place_;
  Task on_admitted_;
};

class ReplyPacer::UnreadReply {
 public:
  UnreadReply() = default;
  UnreadReply(std::shared_ptr<ReplyPacer> pacer, uint64_t bytes)
      : pacer_(std::move(pacer)), charge_(pacer_->unread_, bytes) {}
  UnreadReply(UnreadReply&& other) noexcept = default;
  UnreadReply& operator=(UnreadReply&& other) = delete;
  ~UnreadReply();

 private:
  std::shared_ptr<ReplyPacer> pacer_;
  Charge charge_;
};

}  // namespace tensorlease::daemon
