#include "broker/request/backoff.h"

#include <algorithm>

namespace tensorlease::daemon {
namespace {

constexpr size_t kMostLate = 8;
constexpr Duration kFirstPause = std::chrono::seconds(1);
constexpr Duration kLongestPause = std::chrono::seconds(30);

}  // namespace

bool Backoff::Admits(SessionId session, const std::string& model) {
  const auto found = entries_.empty() ? entries_.end() : entries_.find({session, model});
  if (found == entries_.end() || found->second->late < kMostLate) {
    return true;
  }
  if (found->second->pause_timer != nullptr) {
    return false;
  }
  Pause(*found->second);
  return true;
}

void Backoff::WhenChanged(SessionId session, const std::string& model, Task changed) {
  entries_.at({session, model})->waiting.push_back(std::move(changed));
}

void Backoff::NoteReplyInTime(SessionId session, const std::string& model) {
  if (entries_.empty()) {
    return;
  }
  if (const auto forgiven = entries_.extract({session, model})) {
    Wake(*forgiven.mapped());
  }
}

void Backoff::Pause(Entry& entry) {
  entry.pause = std::clamp(2 * entry.pause, kFirstPause, kLongestPause);
  entry.pause_timer = scheduler_.After(entry.pause, [this, &entry] { Wake(entry); });
}

void Backoff::Wake(Entry& entry) {
  for (Task& task : std::exchange(entry.waiting, {})) {
    scheduler_.Soon(std::move(task));
  }
  entry.pause_timer.reset();
}

Backoff::LateRequest::LateRequest(Backoff& backoff, SessionId session, const std::string& model)
    : backoff_(backoff) {
  std::shared_ptr<Entry>& entry = backoff.entries_[{session, model}];
  if (entry == nullptr) {
    entry = std::make_shared<Entry>(Entry{.key = {session, model}});
  }
  entry_ = entry;
  if (++entry->late == kMostLate) {
    entry->pause = {};
    backoff.Pause(*entry);
  }
}

Backoff::LateRequest::~LateRequest() {
  if (--entry_->late < kMostLate) {
    backoff_.Wake(*entry_);
  }
  const auto current = backoff_.entries_.find(entry_->key);
  if (entry_->late == 0 && current != backoff_.entries_.end() && current->second == entry_) {
    backoff_.entries_.erase(current);
  }
}

}  // namespace tensorlease::daemon
