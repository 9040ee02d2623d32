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

#include <functional>
#include <map>
#include <string>

#include "base/scheduler.h"
#include "broker/journal.h"
#include "broker/upstream.h"

namespace tensorlease::daemon {

class KeptRegistrations {
 public:
  // `on_given_up` runs when names are no longer kept, and so may be unregistered.
  KeptRegistrations(Scheduler& scheduler, Journal& journal, Task on_given_up)
      : scheduler_(scheduler), journal_(journal), on_given_up_(std::move(on_given_up)) {}

  void Keep(const saved::KeptRegistration& registration);
  void Forget(const std::string& name);
  // Marks a region whose pages cannot be freed, so that the lower limit applies to it.
  void NoteHoldsMemory(const std::string& name);
  // Frees the region's pages periodically while it is kept, because a late read allocates them
  // again.
  void KeepEmpty(const std::string& name, const std::function<void()>& drop_pages);
  // Forgets the regions that the upstream no longer had at the time `asked`.
  void ForgetUnlisted(const RegionList& listed, TimePoint asked);

  bool Empty() const { return entries_.empty(); }
  bool Has(const std::string& name) const { return entries_.contains(name); }
  bool HasKey(const std::string& key) const;

  void NoteSuccess(const std::string& ensemble, TimePoint sent);

  // At a hand-over, records that no request can write through this name, so it needs no fence.
  void SaveAsIdle(const std::string& name);
  void Adopt(const saved::KeptRegistration& registration);
  bool WasHandedOverIdle(const std::string& name) const;
  // The name under which that file was handed over idle; empty if there is none.
  std::string FindIdle(const std::string& key) const;

 private:
  struct Entry {
    saved::KeptRegistration saved;
    TimePoint failed;
    bool was_idle = false;
    Timer next_drop;
  };

  void DropPagesAfter(Duration delay, Entry& entry, const std::function<void()>& drop_pages);
  void Save(const saved::KeptRegistration& registration);
  void EnforceLimit(bool holding_memory, size_t limit);

  Scheduler& scheduler_;
  Journal& journal_;
  Task on_given_up_;
  std::map<std::string, Entry> entries_;
  // For each ensemble, when its latest successful request was sent.
  std::map<std::string, TimePoint> succeeded_;
  Timer review_;
};

}  // namespace tensorlease::daemon
