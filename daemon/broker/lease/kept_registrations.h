// Registrations that must not be undone.
//
// Before 2.66, Triton reports an ensemble's failure while its other steps are still queued. They
// read the request's inputs whenever their turn comes, nothing says when that has been, and Triton
// crashes if the region is unregistered by then. So it stays registered, and only its pages are
// given back. The names are saved, so that later daemons leave them alone too.
//
// Triton cannot map any number of regions. Beyond a limit, the older half is given up, but only
// those whose ensemble has since run a later request through all of its steps.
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
  // Its pages will not be given back, so the lower limit applies to it.
  void NoteHoldsMemory(const std::string& name);
  // A step that reads a region after its pages were dropped brings them back. So this drops them
  // again from time to time, for as long as the name is kept.
  void KeepEmpty(const std::string& name, std::function<void()> drop_pages);
  // Forgets those that the upstream, when it was asked, no longer had.
  void ForgetUnlisted(const RegionList& listed, TimePoint asked);

  bool Empty() const { return entries_.empty(); }
  bool Has(const std::string& name) const { return entries_.contains(name); }
  bool HasKey(const std::string& key) const;

  void NoteSuccess(const std::string& ensemble, TimePoint sent);

  // At a hand-over: no request can write through this name, so it needs no fence.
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

  void DropPagesAfter(Duration delay, Entry& entry, std::function<void()> drop_pages);
  void Save(const saved::KeptRegistration& registration);
  void EnforceLimit(bool holding_memory, size_t limit);

  Scheduler& scheduler_;
  Journal& journal_;
  Task on_given_up_;
  std::map<std::string, Entry> entries_;
  // By ensemble: when the latest request that has succeeded was sent.
  std::map<std::string, TimePoint> succeeded_;
  Timer review_;
};

}  // namespace tensorlease::daemon
