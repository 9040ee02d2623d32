// Calls that wait, in order, while the daemon looks for a moment to hand over.
#pragma once

#include <list>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "base/scheduler.h"

namespace tensorlease::daemon {

class HeldCalls {
 public:
  // A sequence start may be waiting for a slot that only the open sequences can free, and a step's
  // stream may be waiting for a later step. kAllButOpenSequences lets those sequences continue.
  enum class Scope : uint8_t { kAllCalls, kAllButOpenSequences };
  using Models = std::map<std::string, Scope>;

  // Runs `start` now, or when such a request is no longer held.
  void Start(const std::string& model, const std::string& session, const v1::Sequence& sequence,
             bool continues_sequence, auto start) {
    if (!all_ && models_.empty()) {
      start();
      return;
    }
    Start({model, session + sequence.SerializeAsString(), continues_sequence, std::move(start)});
  }

  void HoldAll() { all_ = true; }

  // Holds only the calls to these models, and starts all others.
  void HoldOnly(Models models) {
    all_ = false;
    models_ = std::move(models);
    held_sequences_.clear();
    for (Call& call : std::exchange(waiting_, {})) {
      Start(std::move(call));
    }
  }

 private:
  struct Call {
    std::string model;
    std::string sequence;
    bool continues_sequence = false;
    Task start;
  };

  void Start(Call call) {
    const auto model = models_.find(call.model);
    const bool may_pass =
        model == models_.end() ||
        (model->second == Scope::kAllButOpenSequences && call.continues_sequence &&
         !held_sequences_.contains({call.model, call.sequence}));
    if (may_pass && !all_) {
      call.start();
    } else {
      held_sequences_.emplace(call.model, call.sequence);
      waiting_.push_back(std::move(call));
    }
  }

  bool all_ = false;
  Models models_;
  std::list<Call> waiting_;
  // The model and sequence of each held call. No call may overtake an earlier one of its sequence.
  std::set<std::pair<std::string, std::string>> held_sequences_;
};

}  // namespace tensorlease::daemon
