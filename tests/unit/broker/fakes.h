// The small things that a broker must be handed.
#pragma once

#include "broker/journal.h"
#include "broker/session/session.h"

namespace tensorlease::daemon {

class Silence final : public SessionObserver {
  void Notify(const v1::OpenSessionResponse& /*event*/) override {}
  void Ended(const Error& /*cause*/) override {}
};

struct FakeJournal final : Journal {
  void Put(const std::string& key, const saved::Item& item) override { items[key] = item; }
  void Erase(const std::string& key) override { items.erase(key); }
  SavedItems items;
};

}  // namespace tensorlease::daemon
