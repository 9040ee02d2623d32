// The last few things that an operator would want to know of, for `status`.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "broker/session/session.h"

namespace tensorlease::daemon {

class Events {
 public:
  explicit Events(const Scheduler& scheduler) : scheduler_(scheduler) {}

  // Adds an event that every user may see.
  void Add(const std::string& text);
  // `what_happened` follows the session's name.
  void Add(const Session& session, const std::string& what_happened);

  void Report(const Caller& caller, uint64_t unix_time_ms, v1::GetStatusResponse& status) const;

 private:
  struct Entry {
    TimePoint time;
    v1::Event event;
  };

  void Keep(v1::Event event);

  const Scheduler& scheduler_;
  // Newest first.
  std::deque<Entry> entries_;
};

}  // namespace tensorlease::daemon
