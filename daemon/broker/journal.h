// The table in which the broker saves its state for the next daemon. Each change must be saved by
// the time its call returns, so that the broker can save before it acts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

#include "broker/arithmetic.h"
#include "broker/ids.h"
#include "tensorlease/saved/saved.pb.h"

namespace tensorlease::daemon {

using SavedItems = std::map<std::string, saved::Item>;

class Journal {
 public:
  virtual ~Journal() = default;

  // Neither writes anything if it changes nothing.
  virtual void Put(const std::string& key, const saved::Item& item) = 0;
  virtual void Erase(const std::string& key) = 0;
};

inline std::string JournalKey(SessionId id) {
  return "session " + std::to_string(Number(id));
}
inline std::string JournalKey(LeaseId id) {
  return "lease " + std::to_string(Number(id));
}
inline std::string JournalKey(const saved::Alias& alias) {
  return "alias " + std::to_string(alias.session_id()) + " " + alias.name();
}

// Counts ids on from where the last daemon stopped. They are reserved in blocks, to save writes.
struct IdCounter {
  void SkipTo(uint64_t used) { last = std::max(last, used); }

  uint64_t Next() {
    constexpr uint64_t kBlock = 100;
    saved::Item item;
    (item.*set_reserved)(RoundUp(++last, kBlock));
    journal.Put(key, item);
    return last;
  }

  Journal& journal;
  std::string key;
  void (saved::Item::*set_reserved)(uint64_t);
  uint64_t last = 0;
};

}  // namespace tensorlease::daemon
