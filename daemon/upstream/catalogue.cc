#include "upstream/catalogue.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/proto_json.h"
#include "inference/inference.pb.h"
#include "inference/model_control.pb.h"

namespace tensorlease::daemon {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRefreshInterval = 1s;
constexpr Duration kKeptUnused = 30s;
constexpr Duration kFetchDeadline = 30s;

v1::TensorSpec DescribeTensor(const auto& tensor, bool batched) {
  v1::TensorSpec spec;
  spec.set_name(tensor.name());
  // The two enums have the same numbers.
  spec.set_datatype(static_cast<v1::DataType>(tensor.data_type()));
  spec.set_is_shape_tensor(tensor.is_shape_tensor());
  if (batched) {
    spec.add_shape(-1);
  }
  spec.mutable_shape()->MergeFrom(tensor.dims());
  return spec;
}

v1::ModelInfo DescribeInterface(const inference::ModelConfig& config) {
  const bool batches = config.max_batch_size() > 0;
  v1::ModelInfo info;
  for (const inference::ModelInput& input : config.input()) {
    v1::TensorSpec& spec = *info.add_inputs();
    spec = DescribeTensor(input, batches && !input.is_shape_tensor());
    spec.set_optional(input.optional());
  }
  for (const inference::ModelOutput& output : config.output()) {
    *info.add_outputs() = DescribeTensor(output, batches);
  }
  info.set_max_batch_size(config.max_batch_size());
  info.set_decoupled(config.model_transaction_policy().decoupled());
  info.set_stateful(config.has_sequence_batching());
  // Never 0, and small enough for JavaScript's numbers.
  info.set_revision((std::hash<std::string>()(info.SerializeAsString()) >> 12) + 1);
  return info;
}

// An ensemble has no instances of its own, so its capacity is not known.
uint32_t CapacityOf(const inference::ModelConfig& config) {
  uint32_t instances = 0;
  for (const inference::ModelInstanceGroup& group : config.instance_group()) {
    instances += group.count() * std::max(group.gpus_size(), 1);
  }
  return instances * (config.has_dynamic_batching() ? std::max(config.max_batch_size(), 1) : 1);
}

Model::SeenIds SeenIdsOf(const inference::ModelConfig& config) {
  using Control = inference::ModelSequenceBatching::Control;
  for (const auto& input : config.sequence_batching().control_input()) {
    for (const Control& control : input.control()) {
      if (control.kind() == Control::CONTROL_SEQUENCE_CORRID) {
        return control.data_type() == inference::TYPE_STRING ? Model::SeenIds::kText
                                                             : Model::SeenIds::kNumbers;
      }
    }
  }
  // Any of an ensemble's steps may see them.
  return config.has_ensemble_scheduling() ? Model::SeenIds::kAny : Model::SeenIds::kNone;
}

// Whether two of an ensemble's steps can be under way at once.
bool HasParallelSteps(const inference::ModelConfig& config) {
  using Step = inference::ModelEnsembling::Step;
  std::set<std::string> tensors;
  for (const inference::ModelInput& input : config.input()) {
    tensors.insert(input.name());
  }
  const auto is_ready = [&](const Step* step) {
    return std::all_of(step->input_map().begin(), step->input_map().end(),
                       [&](const auto& input) { return tensors.contains(input.second); });
  };
  const auto& steps = config.ensemble_scheduling().step();
  std::vector<const Step*> waiting(steps.pointer_begin(), steps.pointer_end());
  while (std::ranges::count_if(waiting, is_ready) == 1) {
    const auto next = std::ranges::find_if(waiting, is_ready);
    for (const auto& [name, tensor] : (*next)->output_map()) {
      tensors.insert(tensor);
    }
    waiting.erase(next);
  }
  // A decoupled step goes on while the next one works on its first response.
  return !waiting.empty() || (!steps.empty() && config.model_transaction_policy().decoupled());
}

std::shared_ptr<const Model> Describe(const inference::ModelConfig& config,
                                      const inference::ModelMetadataResponse& metadata) {
  Model model = {.info = DescribeInterface(config),
                 .config_json = ToJson(config),
                 .capacity = CapacityOf(config),
                 .priority_levels = config.dynamic_batching().priority_levels(),
                 .default_priority = config.dynamic_batching().default_priority_level(),
                 .seen_ids = SeenIdsOf(config),
                 .has_parallel_steps = HasParallelSteps(config),
                 .sequence_idle_limit = DurationFromMicros(
                     config.sequence_batching().max_sequence_idle_microseconds())};
  model.info.set_name(metadata.name());
  model.info.set_platform(metadata.platform());
  *model.info.mutable_versions() = metadata.versions();
  return std::make_shared<const Model>(std::move(model));
}

void FetchFromTriton(GrpcClient& client, const inference::ModelName& name,
                     Catalogue::Fetched done) {
  using inference::ModelConfigResponse;
  using inference::ModelMetadataResponse;
  const GrpcClient::Options options = {.deadline = kFetchDeadline};
  auto on_config = [&client, name, options,
                    done = std::move(done)](Reply<ModelConfigResponse> config) mutable {
    if (!config) {
      done(Failure(ClassifyControl(config.error())));
      return;
    }
    auto on_metadata = [config = std::move(*config),
                        done = std::move(done)](const Reply<ModelMetadataResponse>& reply) mutable {
      done(reply.map(std::bind_front(Describe, std::cref(config.config())))
               .map_error(ClassifyControl));
    };
    client.Call<ModelMetadataResponse>("ModelMetadata", name, options, std::move(on_metadata));
  };
  client.Call<ModelConfigResponse>("ModelConfig", name, options, std::move(on_config));
}

}  // namespace

std::shared_ptr<const Model> Catalogue::Find(const std::string& name, const std::string& version) {
  const auto entry = entries_.find({name, version});
  if (entry == entries_.end()) {
    return nullptr;
  }
  entry->second.last_used = scheduler_.Now();
  return entry->second.model;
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
  inference::ModelName name;
  name.set_name(key.first);
  name.set_version(key.second);
  FetchFromTriton(client_, name,
                  [this, key, waiters = std::exchange(entry.waiting, {})](
                      const auto& model) mutable { OnFetched(key, std::move(waiters), model); });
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
