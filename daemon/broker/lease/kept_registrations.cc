#include "broker/lease/kept_registrations.h"

#include <algorithm>
#include <vector>

namespace tensorlease::daemon {
namespace {

std::string KeyOfKept(const std::string& name) {
  return "kept " + name;
}

}  // namespace

void KeptRegistrations::Keep(const saved::KeptRegistration& registration) {
  entries_[registration.name()] = {.saved = registration, .failed = scheduler_.Now()};
  Save(registration);
}

void KeptRegistrations::Save(const saved::KeptRegistration& registration) {
  saved::Item item;
  *item.mutable_kept_registration() = registration;
  journal_.Put(KeyOfKept(registration.name()), item);
}

void KeptRegistrations::Forget(const std::string& name) {
  if (entries_.erase(name) > 0) {
    journal_.Erase(KeyOfKept(name));
  }
}

void KeptRegistrations::NoteHoldsMemory(const std::string& name) {
  saved::KeptRegistration& registration = entries_.at(name).saved;
  registration.set_holds_memory(true);
  Save(registration);
}

void KeptRegistrations::KeepEmpty(const std::string& name,
                                  const std::function<void()>& drop_pages) {
  const auto entry = entries_.find(name);
  if (drop_pages && entry != entries_.end()) {
    DropPagesAfter(std::chrono::seconds(1), entry->second, drop_pages);
  }
}

void KeptRegistrations::DropPagesAfter(Duration delay, Entry& entry,
                                       const std::function<void()>& drop_pages) {
  constexpr Duration kLongestDelay = std::chrono::minutes(10);
  entry.next_drop = scheduler_.After(delay, [=, this, &entry] {
    scheduler_.RunOnWorker(drop_pages, [] {});
    DropPagesAfter(std::min(2 * delay, kLongestDelay), entry, drop_pages);
  });
}

void KeptRegistrations::ForgetUnlisted(const RegionList& listed, TimePoint asked) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (entry->second.failed <= asked && !listed.contains(entry->first)) {
      Forget(std::string(entry->first));
    }
  }
}

bool KeptRegistrations::HasKey(const std::string& key) const {
  return std::ranges::any_of(entries_,
                             [&](const auto& entry) { return entry.second.saved.key() == key; });
}

void KeptRegistrations::NoteSuccess(const std::string& ensemble, TimePoint sent) {
  constexpr size_t kMostEmptied = 1024;
  constexpr size_t kMostHoldingMemory = 8;
  if (entries_.size() <= kMostHoldingMemory) {
    return;
  }
  succeeded_[ensemble] = std::max(succeeded_[ensemble], sent);
  if (review_ == nullptr) {
    review_ = scheduler_.After(std::chrono::seconds(1), [this] {
      review_.reset();
      EnforceLimit(/*holding_memory=*/false, kMostEmptied);
      EnforceLimit(/*holding_memory=*/true, kMostHoldingMemory);
    });
  }
}

void KeptRegistrations::EnforceLimit(bool holding_memory, size_t limit) {
  std::vector<const Entry*> oldest;
  for (const auto& [name, entry] : entries_) {
    if (entry.saved.holds_memory() == holding_memory) {
      oldest.push_back(&entry);
    }
  }
  if (oldest.size() <= limit) {
    return;
  }
  std::ranges::sort(oldest, {}, &Entry::failed);
  oldest.resize(oldest.size() - (limit / 2));
  std::erase_if(oldest, [this](const Entry* entry) {
    return succeeded_[entry->saved.ensemble()] <= entry->failed;
  });
  for (const Entry* entry : oldest) {
    Forget(std::string(entry->saved.name()));
  }
  if (!oldest.empty()) {
    on_given_up_();
  }
}

void KeptRegistrations::SaveAsIdle(const std::string& name) {
  saved::KeptRegistration registration = entries_.at(name).saved;
  registration.set_idle(true);
  Save(registration);
}

void KeptRegistrations::Adopt(const saved::KeptRegistration& registration) {
  // Clear the idle flag, because this daemon may use the region and then crash.
  saved::KeptRegistration in_use = registration;
  in_use.clear_idle();
  Keep(in_use);
  entries_.at(registration.name()).was_idle = registration.idle();
}

bool KeptRegistrations::WasHandedOverIdle(const std::string& name) const {
  const auto entry = entries_.find(name);
  return entry != entries_.end() && entry->second.was_idle;
}

std::string KeptRegistrations::FindIdle(const std::string& key) const {
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) {
    return entry.second.was_idle && entry.second.saved.key() == key;
  });
  return found != entries_.end() ? found->first : std::string();
}

}  // namespace tensorlease::daemon
