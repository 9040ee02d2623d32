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

// Counts ids on from where the last daemon stopped. They are reserved in blocks, to save writes.
class IdCounter {
 public:
  using Setter = void (saved::Item::*)(uint64_t);

  IdCounter(Journal& journal, std::string key, Setter set_reserved)
      : journal_(journal), key_(std::move(key)), set_reserved_(set_reserved) {}

  void SkipTo(uint64_t last) { last_ = std::max(last_, last); }

  uint64_t Next() {
    constexpr uint64_t kBlock = 100;
    saved::Item item;
    (item.*set_reserved_)(RoundUp(++last_, kBlock));
    journal_.Put(key_, item);
    return last_;
  }

 private:
  Journal& journal_;
  std::string key_;
  Setter set_reserved_;
  uint64_t last_ = 0;
};

}  // namespace tensorlease::daemon
