// Tracks a connection's unfinished calls, and decides which to send next.
//
// The daemon stops reading from a connection whose open calls hold 256 MiB, so further calls are
// queued here. Some calls depend on others: for example, a sequence's start may need the slot that
// another's last step frees. So each kind of call has its own places. So does each model, in case
// one hangs. A large request takes several.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "deadline.h"
#include "frames.h"
#include "tensorlease/v1/tensorlease.pb.h"

namespace tensorlease::internal {

// Gets each frame of a call, and always a last one. It must neither block nor throw.
using Handler = std::function<void(v1::Frame&)>;

// In the order in which waiting calls are served.
enum class CallKind : std::uint8_t {
  kRelease,
  kSettle,
  kEndSequence,
  kOther,
  kStep,  // A request whose sequence has its slot in the model.
  kRequest,
};

inline constexpr std::size_t kMostOpenSettles = 256;

// What happens to a call when the daemon exits.
enum class Delivery : std::uint8_t {
  kAtMostOnce,     // Fails if the daemon may have received it, or else waits for the next daemon.
  kAtLeastOnce,    // Is idempotent, so it is sent to each daemon until one answers.
  kEvenIfGivenUp,  // The same, but its handler stops waiting as for kAtMostOnce.
  kNowOrNever,     // Fails at once.
};

// The calls of one sequence, which are sent in order and a few at a time.
struct CallOrder {
  void NoteAnswer(const v1::Frame& frame) {
    if (frame.has_reply() || frame.error().outcome() == v1::OUTCOME_RAN) {
      has_slot = true;
    }
  }

  // For the next daemon, which ends the sequence unless this object still lives.
  v1::Holdings::OpenSequence sequence;
  // Whether a step has run. Until then the next call waits for the answer to the last.
  std::atomic<bool> has_slot = false;

  // Only the CallLimit uses these.
  std::set<std::uint64_t> unsent;
  std::uint64_t queued = 0;
  std::size_t open = 0;
};

struct CallOptions {
  CallKind kind = CallKind::kOther;
  // Empty unless it is a request.
  std::string model{};
  Delivery delivery = Delivery::kAtMostOnce;
  std::shared_ptr<CallOrder> order{};
  // Gets the daemon's last frame if the handler was told of a timeout before it came.
  Handler on_late{};
};

// The places of one kind of call to one model.
struct CallShare {
  CallKind kind = CallKind::kOther;
  std::size_t taken = 0;
  // The calls that wait only for a place.
  std::set<std::uint64_t> queue;
};

struct Call {
  std::uint64_t number = 0;
  Request request;
  // Null if nobody wants its frames.
  std::shared_ptr<Handler> handler;
  CallOptions options;
  // The offset in the connection's byte stream at which it ends. None until it is sent.
  std::optional<std::uint64_t> sent_up_to{};
  // When its handler stops waiting for the next daemon, and for an answer.
  Deadline daemon_by{};
  Deadline answer_by{};
  bool cancelled = false;
  bool heard_from = false;

  // Only the CallLimit uses these.
  CallShare* share = nullptr;
  std::size_t places = 0;
};

class CallLimit {
 public:
  bool empty() const { return calls_.empty(); }
  // Sent or not. Steps count as requests.
  std::size_t Count(CallKind kind) const;

  // Numbers give the order in which the calls of one kind are sent.
  Call& Add(Call call);
  Call* Find(std::uint64_t number);
  void Remove(Call& call);
  // Visits the calls in order, and removes those for which `visit` says true.
  void Sift(const std::function<bool(Call&)>& visit);

  // The next call to send, of the kinds up to `last`. Null if there is none, or it is at its limit.
  Call* Next(CallKind last);
  void MarkSent(Call& call, std::uint64_t up_to);
  void MarkUnsent(Call& call);

 private:
  static constexpr std::size_t kKinds = static_cast<std::size_t>(CallKind::kRequest) + 1;

  void Enter(Call& call);
  void Leave(const Call& call);
  void Queue(Call& call, CallKind kind);
  void Dequeue(const Call& call);
  void QueueFirstOf(CallOrder& order);

  std::map<std::uint64_t, Call> calls_;
  std::map<std::pair<CallKind, std::string>, CallShare> shares_;
  // Those whose queue is not empty.
  std::vector<const CallShare*> waiting_;
  std::array<std::size_t, kKinds> counts_{};
};

// Handlers that were removed from their calls. They are called once no lock is held.
class Failures {
 public:
  void Add(Call& call, v1::Frame last) {
    if (call.handler) {
      failures_.push_back({.handler = std::move(call.handler), .last = std::move(last)});
    }
  }

  void Tell() {
    for (Failure& failure : failures_) {
      (*failure.handler)(failure.last);
    }
    failures_.clear();
  }

 private:
  struct Failure {
    std::shared_ptr<Handler> handler;
    v1::Frame last;
  };

  std::vector<Failure> failures_;
};

}  // namespace tensorlease::internal
