// Descriptions of the models in use, so that a request is checked without a call to Triton.
// Triton does not announce a reload, so they are refreshed for as long as they are used.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "broker/model.h"
#include "upstream/grpc/client.h"

namespace tensorlease::daemon {

class Catalogue {
 public:
  using Fetched = Done<std::shared_ptr<const Model>>;

  Catalogue(Scheduler& scheduler, GrpcClient& client) : scheduler_(scheduler), client_(client) {}

  // Null if it is not known.
  std::shared_ptr<const Model> Find(const std::string& name, const std::string& version);

  // In any version.
  bool Has(const std::string& name) const;

  // Fetches a fresh description, and never answers from a fetch that started before this call.
  void Fetch(const std::string& name, const std::string& version, Fetched done);

  // Forgets all versions.
  void Forget(const std::string& name);
  void ForgetAll();

 private:
  // Name and version.
  using Key = std::pair<std::string, std::string>;

  struct Entry {
    std::shared_ptr<const Model> model;
    TimePoint last_used;
    bool fetching = false;
    // The callers that are waiting for the next fetch to start.
    std::vector<Fetched> waiting;
    Timer refresh;
  };

  void StartFetch(const Key& key);
  void OnFetched(const Key& key, std::vector<Fetched> waiters,
                 const Result<std::shared_ptr<const Model>>& model);

  Scheduler& scheduler_;
  GrpcClient& client_;
  std::map<Key, Entry> entries_;
};

}  // namespace tensorlease::daemon
