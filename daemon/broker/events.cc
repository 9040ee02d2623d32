#include "broker/events.h"

#include <algorithm>

#include "base/text.h"

namespace tensorlease::daemon {

void Events::Add(const std::string& text) {
  v1::Event event;
  event.set_text(text);
  Keep(std::move(event));
}

void Events::Add(const Session& session, const std::string& what_happened) {
  constexpr size_t kMostNameBytes = 64;
  const std::string who = session.name.empty() ? fmt::format("session {}", Number(session.id))
                                               : Abridged(session.name, kMostNameBytes);
  v1::Event event;
  event.set_text(fmt::format("{} {}", who, what_happened));
  event.set_session_id(Number(session.id));
  event.set_pid(session.caller.pid);
  event.set_uid(session.caller.uid);
  Keep(std::move(event));
}

void Events::Keep(v1::Event event) {
  constexpr size_t kMostKept = 64;
  // Drop duplicates, so that a client that is refused in a loop does not push out other events.
  std::erase_if(entries_, [&](const Entry& entry) {
    return event.session_id() != 0 && entry.event.session_id() == event.session_id() &&
           entry.event.text() == event.text();
  });
  entries_.push_front({.time = scheduler_.Now(), .event = std::move(event)});
  entries_.resize(std::min(entries_.size(), kMostKept));
}

void Events::Report(const Caller& caller, uint64_t unix_time_ms,
                    v1::GetStatusResponse& status) const {
  for (const auto& [time, event] : entries_) {
    if (event.session_id() == 0 || caller.MaySee({.uid = event.uid()})) {
      v1::Event& shown = *status.add_events();
      shown = event;
      shown.set_unix_time_ms(unix_time_ms - Milliseconds(scheduler_.Now() - time));
    }
  }
}

}  // namespace tensorlease::daemon
