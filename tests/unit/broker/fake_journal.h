#pragma once

#include "broker/journal.h"

namespace tensorlease::daemon {

struct FakeJournal final : Journal {
  void Put(const std::string& key, const saved::Item& item) override { items[key] = item; }
  void Erase(const std::string& key) override { items.erase(key); }
  SavedItems items;
};

}  // namespace tensorlease::daemon
