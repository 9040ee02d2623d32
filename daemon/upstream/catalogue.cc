#include "upstream/catalogue.h"

#include "upstream/model_description.h"
#include "upstream/triton.h"

namespace tensorlease::daemon {

std::shared_ptr<const Model> Catalogue::Find(const std::string& name, const std::string& version) {
  const auto entry = entries_.find({name, version});
  if (entry == entries_.end()) {
    return nullptr;
  }
  entry->second.last_used = triton_.loop.Now();
  return entry->second.model;
}

bool Catalogue::Has(const std::string& name) const {
  auto entry = entries_.lower_bound({name, ""});
  for (; entry != entries_.end() && entry->first.first == name; ++entry) {
    if (entry->second.model != nullptr) {
      return true;
    }
  }
  return false;
}

void Catalogue::Fetch(const std::string& name, const std::string& version, Fetched done) {
  if (const Result<> available = triton_.Available(); !available) {
    triton_.loop.Soon(std::bind_front(std::move(done), Forward(available)));
    return;
  }
  Entry& entry = entries_[{name, version}];
  entry.last_used = triton_.loop.Now();
  entry.waiting.push_back(std::move(done));
  if (!entry.fetching) {
    StartFetch({name, version});
  }
}

void Catalogue::StartFetch(const Key& key) {
  static constexpr Duration kRefreshInterval = std::chrono::seconds(1);
  static constexpr Duration kKeptUnused = std::chrono::seconds(30);
  Entry& entry = entries_.at(key);
  entry.fetching = true;
  entry.refresh.reset();
  auto on_fetched = [this, key, &entry,
                     waiters = std::exchange(entry.waiting, {})](const auto& model) mutable {
    entry.fetching = false;
    entry.model = model.value_or(nullptr);
    if (!entry.waiting.empty()) {
      StartFetch(key);
    } else if (model && triton_.loop.Now() - entry.last_used < kKeptUnused) {
      entry.refresh = triton_.loop.After(kRefreshInterval, [this, key] { StartFetch(key); });
    } else {
      entries_.erase(key);
    }
    for (Fetched& waiter : waiters) {
      waiter(model);
    }
  };
  LookUpModel(triton_.grpc, NameModel(key.first, key.second), std::move(on_fetched));
}

void Catalogue::Forget(const std::string& name) {
  auto entry = entries_.lower_bound({name, ""});
  for (; entry != entries_.end() && entry->first.first == name; ++entry) {
    entry->second.model.reset();
  }
}

void Catalogue::ForgetAll() {
  std::erase_if(entries_, [](const auto& entry) { return !entry.second.fetching; });
  for (auto& [key, entry] : entries_) {
    entry.model.reset();
  }
}

}  // namespace tensorlease::daemon
