// Descriptions of the models in use, so that a request is checked without a call to Triton.
// Triton does not announce a reload, so they are refreshed for as long as they are used.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/scheduler.h"
#include "broker/model.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"

namespace tensorlease::daemon {

class Triton;

inference::ModelName NameModel(const std::string& name, const std::string& version = "");

// For an ensemble, without its steps.
Model DescribeModel(const inference::ModelConfig& config,
                    const inference::ModelMetadataResponse& metadata);

class Catalogue {
 public:
  using Fetched = Done<std::shared_ptr<const Model>>;

  explicit Catalogue(Triton& triton) : triton_(triton) {}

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
    // The entry is not erased while this is set.
    bool fetching = false;
    // The callers that are waiting for the next fetch to start.
    std::vector<Fetched> waiting;
    Timer refresh;
  };

  void StartFetch(const Key& key);

  Triton& triton_;
  std::map<Key, Entry> entries_;
};

}  // namespace tensorlease::daemon
