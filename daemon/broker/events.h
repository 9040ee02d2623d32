// The last few things that an operator would want to know of, for `status`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>

#include "base/text.h"
#include "broker/session/session.h"

namespace tensorlease::daemon {

class Events {
 public:
  explicit Events(const Scheduler& scheduler) : scheduler_(scheduler) {}

  // With a session, `text` follows its name, and other users do not see the event.
  void Add(const std::string& text, const Session* session = nullptr) {
    constexpr size_t kMostKept = 64;
    constexpr size_t kMostNameBytes = 64;
    v1::Event event;
    event.set_text(text);
    if (session != nullptr) {
      const std::string who = session->name.empty() ? fmt::format("session {}", Number(session->id))
                                                    : Abridged(session->name, kMostNameBytes);
      event.set_text(fmt::format("{} {}", who, text));
      event.set_session_id(Number(session->id));
      event.set_pid(session->caller.pid);
      event.set_uid(session->caller.uid);
      // Drop duplicates, so that a client that is refused in a loop does not push out other events.
      std::erase_if(entries_, [&](const auto& entry) {
        return entry.second.session_id() == event.session_id() &&
               entry.second.text() == event.text();
      });
    }
    entries_.emplace_front(scheduler_.Now(), std::move(event));
    entries_.resize(std::min(entries_.size(), kMostKept));
  }

  void Report(const Caller& caller, uint64_t unix_time_ms, v1::GetStatusResponse& status) const {
    for (const auto& [time, event] : entries_) {
      if (event.session_id() == 0 || caller.MaySee({.uid = event.uid()})) {
        v1::Event& shown = *status.add_events();
        shown = event;
        shown.set_unix_time_ms(unix_time_ms - Milliseconds(scheduler_.Now() - time));
      }
    }
  }

 private:
  const Scheduler& scheduler_;
  // Newest first.
  std::deque<std::pair<TimePoint, v1::Event>> entries_;
};

}  // namespace tensorlease::daemon
