// Tracks regions that are unsafe to unregister.
//
// Before 2.66, Triton reports an ensemble's failure while its other steps are still queued. They
// read the request's inputs at some unknown later time, and Triton crashes if the region has been
// unregistered by then. So the region stays registered, and only its pages are freed. The names are
// saved, so that later daemons keep them too.
//
// Triton can map only so many regions. Beyond a limit we unregister the older half, but only those
// whose ensemble has since completed a later request.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "broker/context.h"

namespace tensorlease::daemon {

class KeptRegistrations {
 public:
  // `on_given_up` runs when names are no longer kept, and so may be unregistered.
  KeptRegistrations(BrokerContext& context, Task on_given_up)
      : context_(context), on_given_up_(std::move(on_given_up)) {}

  // Also adopts an entry of the last daemon.
  void Keep(const saved::KeptRegistration& registration) {
    entries_[registration.name()] = {.saved = registration, .failed = context_.scheduler.Now()};
    Save(registration.name());
  }

  // `idle` tells the next daemon that no request can write through this name, so it needs no fence.
  // Only a hand-over may say so, because this daemon may otherwise use the region and then crash.
  void Save(const std::string& name, bool idle = false) {
    saved::Item item;
    *item.mutable_kept_registration() = entries_.at(name).saved;
    item.mutable_kept_registration()->set_idle(idle);
    context_.journal.Put(kInJournal + name, item);
  }

  void Forget(const std::string& name) {
    // `name` may point into the entry, which lives as long as this node.
    if (const auto node = entries_.extract(name)) {
      context_.journal.Erase(kInJournal + name);
    }
  }

  // Forgets the regions that the upstream no longer had at the time `asked`.
  void ForgetUnlisted(const RegionList& listed, TimePoint asked) {
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto& [name, entry] = *next++;
      if (entry.failed <= asked && !listed.contains(name)) {
        Forget(name);
      }
    }
  }

  // Marks a region whose pages cannot be freed, so that the lower limit applies to it.
  void NoteHoldsMemory(const std::string& name) {
    entries_.at(name).saved.set_holds_memory(true);
    Save(name);
  }

  // Frees the region's pages periodically while it is kept, because a late read allocates them
  // again.
  void KeepEmpty(const std::string& name, const std::function<void()>& drop_pages,
                 Duration delay = std::chrono::seconds(1)) {
    if (drop_pages && Has(name)) {
      entries_.at(name).next_drop = context_.scheduler.After(delay, [=, this] {
        context_.scheduler.RunOnWorker(drop_pages, [] {});
        KeepEmpty(name, drop_pages, std::min<Duration>(2 * delay, std::chrono::minutes(10)));
      });
    }
  }

  void NoteSuccess(const std::string& ensemble, TimePoint sent) {
    if (entries_.size() <= kMostHoldingMemory) {
      return;
    }
    succeeded_[ensemble] = std::max(succeeded_[ensemble], sent);
    if (review_ == nullptr) {
      review_ = context_.scheduler.After(std::chrono::seconds(1), [this] {
        review_.reset();
        EnforceLimit(/*holding_memory=*/false, kMostEmptied);
        EnforceLimit(/*holding_memory=*/true, kMostHoldingMemory);
      });
    }
  }

  bool Empty() const { return entries_.empty(); }
  bool Has(const std::string& name) const { return entries_.contains(name); }
  bool WasHandedOverIdle(const std::string& name) const {
    return Has(name) && entries_.at(name).saved.idle();
  }

  // The name under which the file with this key is kept; empty if there is none.
  std::string FindByKey(const std::string& key, bool only_if_idle = false) const {
    const auto found = std::ranges::find_if(entries_, [&](const auto& entry) {
      return entry.second.saved.key() == key && (entry.second.saved.idle() || !only_if_idle);
    });
    return found != entries_.end() ? found->first : std::string();
  }

 private:
  static constexpr const char* kInJournal = "kept ";
  static constexpr size_t kMostEmptied = 1024;
  static constexpr size_t kMostHoldingMemory = 8;

  struct Entry {
    saved::KeptRegistration saved;
    TimePoint failed;
    Timer next_drop;
  };

  void EnforceLimit(bool holding_memory, size_t limit) {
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
      Forget(entry->saved.name());
    }
    if (!oldest.empty()) {
      on_given_up_();
    }
  }

  BrokerContext& context_;
  Task on_given_up_;
  std::map<std::string, Entry> entries_;
  // For each ensemble, when its latest successful request was sent.
  std::map<std::string, TimePoint> succeeded_;
  Timer review_;
};

}  // namespace tensorlease::daemon
