// Slows a session that keeps timing out on a model. A request that has timed out still runs, so a
// retry loop on an overloaded model would queue work without bound. Once a session has several such
// late requests, its new ones wait in the daemon, where they can expire unsent. One is sent now and
// then, in case the late ones are stuck in a model that has since been reloaded.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/scheduler.h"
#include "broker/ids.h"

namespace tensorlease::daemon {

class Backoff {
 public:
  // Counts a request for as long as it runs without a caller.
  class LateRequest;

  explicit Backoff(Scheduler& scheduler) : scheduler_(scheduler) {}

  bool Admits(SessionId session, const std::string& model);
  // Only for a request that was not admitted.
  void WhenChanged(SessionId session, const std::string& model, Task changed);
  // The model is not overloaded, so the requests that are late so far no longer count.
  void NoteReplyInTime(SessionId session, const std::string& model);

 private:
  using Key = std::pair<SessionId, std::string>;

  struct Entry {
    Key key;
    size_t late = 0;
    Duration pause{0};
    // While it is set, no request goes.
    Timer pause_timer;
    std::vector<Task> waiting;
  };

  void Pause(Entry& entry);
  void Wake(Entry& entry);

  Scheduler& scheduler_;
  std::map<Key, std::shared_ptr<Entry>> entries_;
};

class Backoff::LateRequest {
 public:
  LateRequest(Backoff& backoff, SessionId session, const std::string& model);
  LateRequest(const LateRequest&) = delete;
  LateRequest& operator=(const LateRequest&) = delete;
  ~LateRequest();

 private:
  Backoff& backoff_;
  std::shared_ptr<Entry> entry_;
};

}  // namespace tensorlease::daemon
