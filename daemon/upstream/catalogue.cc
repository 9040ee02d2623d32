#include "upstream/catalogue.h"

#include <functional>
#include <set>

#include "upstream/model_description.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;
using inference::ModelConfigResponse;
using inference::ModelMetadataResponse;

constexpr Duration kRefreshInterval = 1s;
constexpr Duration kKeptUnused = 30s;
constexpr Duration kFetchDeadline = 30s;

// Asks Triton for a model's configuration and metadata, and then for those of its steps.
class Lookup : public std::enable_shared_from_this<Lookup> {
 public:
  Lookup(GrpcClient& client, Catalogue::Fetched done) : client_(client), done_(std::move(done)) {}

  void Start(const std::string& name, const std::string& version) {
    Ask<ModelConfigResponse>("ModelConfig", {name, version}, [this, name, version](auto config) {
      if (!config) {
        done_(Failure(ClassifyControl(config.error())));
        return;
      }
      Ask<ModelMetadataResponse>("ModelMetadata", {name, version},
                                 std::bind_front(&Lookup::OnMetadata, this, std::move(*config)));
    });
  }

 private:
  using Name = std::pair<std::string, std::string>;

  template <typename Response>
  void Ask(const char* method, const Name& model, Function<void(Reply<Response>)> then) {
    inference::ModelName request;
    request.set_name(model.first);
    request.set_version(model.second);
    client_.Call<Response>(method, request, {.deadline = kFetchDeadline},
                           [self = shared_from_this(), then = std::move(then)](
                               Reply<Response> reply) mutable { then(std::move(reply)); });
  }

  void OnMetadata(const ModelConfigResponse& config, const Reply<ModelMetadataResponse>& metadata) {
    if (!metadata) {
      done_(Failure(ClassifyControl(metadata.error())));
      return;
    }
    model_ = DescribeModel(config.config(), *metadata);
    AskForSteps(config.config());
  }

  void AskForSteps(const inference::ModelConfig& config) {
    for (const auto& step : config.ensemble_scheduling().step()) {
      const Name name = {step.model_name(),
                         step.model_version() < 0 ? "" : std::to_string(step.model_version())};
      if (!asked_.insert(name).second) {
        continue;
      }
      Ask<ModelConfigResponse>("ModelConfig", name, [this](const auto& reply) {
        ++answered_;
        AddStep(reply ? &reply->config() : nullptr, model_);
        AskForSteps(reply ? reply->config() : inference::ModelConfig::default_instance());
      });
    }
    if (answered_ == asked_.size()) {
      done_(std::make_shared<const Model>(std::move(model_)));
    }
  }

  GrpcClient& client_;
  Catalogue::Fetched done_;
  Model model_;
  std::set<Name> asked_;
  size_t answered_ = 0;
};

}  // namespace

std::shared_ptr<const Model> Catalogue::Find(const std::string& name, const std::string& version) {
  const auto entry = entries_.find({name, version});
  if (entry == entries_.end()) {
    return nullptr;
  }
  entry->second.last_used = scheduler_.Now();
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
  const Key key = {name, version};
  Entry& entry = entries_[key];
  entry.last_used = scheduler_.Now();
  entry.waiting.push_back(std::move(done));
  if (!entry.fetching) {
    StartFetch(key);
  }
}

void Catalogue::StartFetch(const Key& key) {
  Entry& entry = entries_.at(key);
  entry.fetching = true;
  entry.refresh.reset();
  auto on_fetched = [this, key, waiters = std::exchange(entry.waiting, {})](
                        const auto& model) mutable { OnFetched(key, std::move(waiters), model); };
  std::make_shared<Lookup>(client_, std::move(on_fetched))->Start(key.first, key.second);
}

void Catalogue::OnFetched(const Key& key, std::vector<Fetched> waiters,
                          const Result<std::shared_ptr<const Model>>& model) {
  Entry& entry = entries_.at(key);
  entry.fetching = false;
  entry.model = model.value_or(nullptr);
  if (!entry.waiting.empty()) {
    StartFetch(key);
  } else if (model && scheduler_.Now() - entry.last_used < kKeptUnused) {
    entry.refresh = scheduler_.After(kRefreshInterval, [this, key] { StartFetch(key); });
  } else {
    entries_.erase(key);
  }
  for (Fetched& waiter : waiters) {
    waiter(model);
  }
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
